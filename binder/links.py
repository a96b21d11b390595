"""Prints the Binder and Colab links, and points the tutorials' set-up cells at the project's address."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from urllib.parse import quote

ADDRESS = ""
"""The project's address on GitHub, as https://github.com/OWNER/REPOSITORY. It has none yet."""
BRANCH = "main"
TUTORIALS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


def links(address: str, tutorial: Path) -> dict[str, str]:
    if not (named := re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?", address)):
        raise ValueError("Set ADDRESS in binder/links.py to the project's https://github.com/OWNER/REPOSITORY.")
    path = f"notebooks/{tutorial.name}"
    return {
        "Binder": f"https://mybinder.org/v2/gh/{named[1]}/{BRANCH}?labpath={quote(path, safe='')}",
        "Colab": f"https://colab.research.google.com/github/{named[1]}/blob/{BRANCH}/{path}",
    }


def pointed_at(address: str, notebook: str) -> str:
    """A notebook's JSON, with a set-up cell that installs from `address`, or without one from the clone."""
    return re.sub(r'(?<=    source = \\")[^\\]*', f"git+{address}" if address else "..", notebook, count=1)


def main() -> None:
    for tutorial in TUTORIALS:
        print(tutorial.stem, *(f"[{name}]({url})" for name, url in links(ADDRESS, tutorial).items()))
        tutorial.write_text(pointed_at(ADDRESS, tutorial.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(str(error))
