"""A real JupyterLab in headless Chromium."""

import json
import os
import re
import secrets
import shutil
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support.kernel import ROOT
from tests.support.servers import free_port, serving

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}
BUSY = "import os, time\nprint('waiting', flush=True)\nwhile os.path.exists('busy'):\n    time.sleep(0.05)"
expect.set_options(timeout=90_000)


@contextmanager
def chromium():
    """The browser on PATH (or in $CHROMIUM), or else the one that Playwright installs."""
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def jupyter_lab(folder, browser, env=None, python=(sys.executable,)):
    port, token = free_port(), secrets.token_hex(12)
    for name, values in _SETTINGS.items():
        path = folder / ".settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    page_config = folder / ".config/labconfig/page_config.json"  # JupyterLab 3 ignores the flag for this
    page_config.parent.mkdir(parents=True, exist_ok=True)
    page_config.write_text(json.dumps({"exposeAppInBrowser": True}))
    private = {
        "JUPYTERLAB_SETTINGS_DIR": folder / ".settings",
        "JUPYTERLAB_WORKSPACES_DIR": folder / ".workspaces",
        "JUPYTER_CONFIG_DIR": folder / ".config",
        "JUPYTER_DATA_DIR": folder / ".data",
        "PYTHONPATH": ROOT,
    }
    command = [*python, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += [f"--IdentityProvider.token={token}", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    url = f"http://127.0.0.1:{port}"
    env = {**os.environ, **{name: str(path) for name, path in private.items()}, **(env or {})}
    with serving(command, f"{url}/api", folder / ".lab.log", cwd=folder, env=env):
        yield Lab(folder, browser, url, token)


class Lab:
    def __init__(self, folder, browser, url, token):
        self.folder, self.browser, self.url, self.token = folder, browser, url, token

    def write(self, name, cells):
        new = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        new.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(new, self.folder / name)

    @contextmanager
    def notebook(self, name, cells=None, height=1000, scale=1, kernel=False):
        """Open a new notebook with these cells, or an existing one, which gets a kernel only on request."""
        if cells is not None:
            self.write(name, cells)
            kernel = True
        context = self.browser.new_context(viewport={"width": 1120, "height": height}, device_scale_factor=scale)
        try:
            context.grant_permissions(["clipboard-read", "clipboard-write"], origin=self.url)
            page = context.new_page()
            page.set_default_timeout(90_000)
            notebook = Notebook(page, self.folder / name)
            self.load(notebook, kernel)
            yield notebook
            page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll?.()")
        finally:
            context.close()

    def load(self, notebook, kernel):
        """Load the page anew. A kernel that the notebook has is kept."""
        page, preference = notebook.page, {"shouldStart": kernel, "canStart": kernel}
        page.goto(f"{self.url}/lab?reset&token={self.token}")
        page.wait_for_function("() => window.jupyterapp")
        page.evaluate("() => jupyterapp.restored.then(() => {})")
        notebook.command("application:toggle-left-area")
        notebook.command("docmanager:open", path=notebook.path.name, kernelPreference=preference)
        page.wait_for_selector(".jp-Notebook .jp-Cell")
        if kernel:
            notebook.wait_idle()

    @contextmanager
    def exported(self, name, width=1120):
        """The page that File, Save and Export As, HTML gives by default, which is sanitized."""
        with self.browser.new_context(viewport={"width": width, "height": 900}, java_script_enabled=False) as context:
            reply = context.request.get(f"{self.url}/nbconvert/html/{name}?sanitize_html=true&token={self.token}")
            assert reply.ok, reply.text()
            context.set_offline(True)
            page = context.new_page()
            page.set_content(reply.text())
            yield page


class Notebook:
    def __init__(self, page, path):
        self.page, self.path = page, path

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args); }", [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    def plots(self, index):
        """Never look for one in the whole page: to save a still, plotly briefly draws a copy of each off screen."""
        return self.output(index).locator(".js-plotly-plot")

    def running(self, index):
        return "*" in self.cell(index).locator(".jp-InputPrompt").inner_text()

    def select(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index; }", index)

    def start(self, index):
        self.select(index)
        self.command("notebook:run-cell")

    def wait(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).to_contain_text(re.compile(r"\d"))

    def run(self, *indices):
        for index in indices:
            self.start(index)
            self.wait(index)

    def printed(self, index):
        """Run a cell, even one that has run before, and give its output."""
        self.select(index)
        self.page.evaluate("() => jupyterapp.commands.execute('notebook:run-cell').then(() => {})")
        expect(self.output(index)).not_to_be_empty()
        return self.output(index).inner_text().strip()

    def paste_and_run(self):
        """Run what is on the clipboard as a new last cell, and give its index."""
        index = self.page.evaluate("() => jupyterapp.shell.currentWidget.model.cells.length")
        self.select(index - 1)
        self.command("notebook:insert-cell-below")
        self.cell(index).locator(".jp-InputArea-editor").click()
        self.page.keyboard.press("ControlOrMeta+V")
        self.page.keyboard.press("Control+Enter")
        self.wait(index)
        return index

    @contextmanager
    def kernel_busy(self, index):
        """Keep a cell that holds BUSY running until the block ends."""
        (flag := self.path.with_name("busy")).touch()
        self.start(index)
        expect(self.output(index)).to_contain_text("waiting")
        yield
        flag.unlink()
        self.wait(index)

    def shut_down(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")

    def run_all(self):
        self.page.evaluate("() => jupyterapp.commands.execute('notebook:run-all-cells')")

    def wait_idle(self):
        session = "jupyterapp.shell.currentWidget?.sessionContext?.session"
        self.page.wait_for_function(f"() => {session}?.kernel?.status === 'idle'")

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
        time.sleep(0.3)

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, as_version=4)
