"""A MkDocs hook that brings in what lies outside docs/: the README, its neighbours and the tutorials."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from nbconvert import HTMLExporter

ROOT = Path(__file__).parents[1]
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files: Files, config: Any) -> Files:
    for name, page in _PAGES.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "LICENSE.txt", content=(ROOT / "LICENSE").read_bytes()))
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        html, _ = HTMLExporter().from_filename(str(notebook))
        html = re.sub(r'href="\.\./docs/([\w/-]+)\.md', r'href="../\1.html', html)
        html = re.sub(r'href="([\w-]+)\.ipynb', r'href="\1.html', html)
        files.append(File.generated(config, f"notebooks/{notebook.stem}.html", content=html))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where docs/ is a folder beside the README."""
    markdown = re.sub(r"\]\((?:\.\./)?(notebooks/[\w-]+)\.ipynb", r"](\1.html", markdown)
    for name, page in _PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}")
    return markdown.replace("](LICENSE)", "](LICENSE.txt)")
