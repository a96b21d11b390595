"""A real marimo editor in headless Chromium. Neither reaches beyond this machine."""

import os
import secrets
import sys
import textwrap
from contextlib import contextmanager

from tests.support.kernel import ROOT
from tests.support.servers import free_port, serving

_SETTINGS = """
[display]
theme = "system"
cell_output = "below"
[runtime]
auto_instantiate = false
[completion]
copilot = false
[language_servers.pylsp]
enabled = false
"""


class Editor:
    def __init__(self, page, names):
        self.page, self._names = page, names

    def run(self, name):
        """Gives the cell's output. The page's header covers the first cell's button, so the mouse is not used."""
        cell = self.page.locator(".marimo-cell").nth(self._names.index(name))
        cell.locator("[data-testid=run-button]:enabled").first.dispatch_event("click")
        return cell.locator(".output-area")

    def stop(self):
        self.page.get_by_test_id("interrupt-button").click()


@contextmanager
def marimo_editor(folder, browser, cells):
    """`cells` has each cell's code, by a name."""
    bodies = (textwrap.indent(textwrap.dedent(code).strip(), "    ") for code in cells.values())
    functions = (f"@app.cell\ndef _():\n{body}\n    return" for body in bodies)
    (folder / "notebook.py").write_text("\n\n".join(["import marimo\n\napp = marimo.App()", *functions]) + "\n")
    (folder / ".marimo.toml").write_text(_SETTINGS)
    private = {name: str(folder / ".home") for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME")}
    env = {**os.environ, **private, "PYTHONPATH": str(ROOT), "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    port, token = free_port(), secrets.token_hex(12)
    command = [sys.executable, "-m", "marimo", "edit", "notebook.py", "--headless", "--skip-update-check"]
    command += ["--no-sandbox", "--host=127.0.0.1", f"--port={port}", f"--token-password={token}"]
    url = f"http://127.0.0.1:{port}"
    with (
        serving(command, f"{url}/health", folder / ".marimo.log", cwd=folder, env=env),
        browser.new_context(viewport={"width": 1100, "height": 1200}) as context,
    ):
        context.route(lambda address: not address.startswith((f"{url}/", "blob:")), lambda route: route.abort())
        page = context.new_page()
        with page.expect_response("**/api/datasources/discover", timeout=90_000):  # asked once it has a kernel
            page.goto(f"{url}/?access_token={token}")
        page.locator(".cm-content").first.wait_for()
        yield Editor(page, list(cells))
