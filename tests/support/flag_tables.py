"""The last section of docs/magics.md. `python -m tests.support.flag_tables` rewrites it."""

from nbkit.magics.extension import MAGICS
from tests.support.kernel import ROOT

PAGE = ROOT / "docs/magics.md"
_HEADING = "\n## Flags\n\n<!-- The rest of this page is written by: python -m tests.support.flag_tables -->\n"


def up_to_date(page):
    """A flag has a row under the first magic that takes it, and later magics only name it."""
    parts, seen = [page.partition("\n## Flags\n")[0] + _HEADING], []
    for command, _ in MAGICS:
        if not command.options:
            continue
        rows = [f"| `{flag.form}` | {flag.help} |\n" for flag in command.options if flag not in seen]
        shared = [f"`{flag.spellings[-1]}`" for flag in command.options if flag in seen]
        parts += [f"### `{command.name} {command.usage}`\n", "".join(["| Flag | Effect |\n|---|---|\n", *rows])]
        parts += [f"Also, as above: {', '.join(shared)}.\n"] if shared else []
        seen += command.options
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
