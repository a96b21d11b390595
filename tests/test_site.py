"""The site that `make docs` builds."""

import functools
import http.server
import shutil
import subprocess
import sys
import threading

import pytest
from playwright.sync_api import expect

from tests.support.kernel import ROOT
from tests.test_docstrings import PUBLIC


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    built = build(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert built.returncode == 0, built.stderr
    return folder


def test_the_reference_has_every_public_name(site):
    pages = "".join(page.read_text(encoding="utf-8") for page in site.glob("reference/*.html"))
    assert [name for name in PUBLIC if f'id="{name}"' not in pages] == []
    assert "Args:" not in pages


def test_search_leads_to_a_keyword_that_derives_from_an_option(site, browser):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/index.html")
            page.get_by_placeholder("Search").click()
            expect(page.get_by_text("Type to start searching")).to_be_visible(timeout=60_000)
            page.keyboard.type("generate_batch frequency_penalty")
            page.locator("a.md-search-result__link[href$='#nbkit.LLM.generate_batch']").click()
            entry = page.locator("[id='nbkit.LLM.generate_batch'] ~ .doc-contents")
            expect(entry.get_by_role("listitem").filter(has_text="frequency_penalty")).to_be_visible()
        finally:
            server.shutdown()


def test_a_broken_link_fails_the_build(tmp_path):
    for folder in ("docs", "notebooks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("mkdocs.yml", "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    with (tmp_path / "README.md").open("a") as readme:
        readme.write("[A page](docs/nowhere.md) and [a heading](docs/magics.md#no-such-heading).\n")
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode != 0
    assert "2 warnings" in built.stdout + built.stderr
