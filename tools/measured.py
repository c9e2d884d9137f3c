"""The measured figures in the docs, from what the benchmarks saved."""

import re
from pathlib import Path

OUTPUT = Path(__file__).parents[1] / "benchmarks" / "output"
REGION = re.compile(r"^(<!-- output: (.*?) -->\n).*?^(<!-- end -->)", re.M | re.S)
TABLE = re.compile(r"^(\|.*\n\|---.*\n)((?:\|(?!.*\n\|---).*\n)*)", re.M)


def filled(page: str) -> str:
    """A page whose regions `<!-- output: NAME ... -->` hold those benchmarks' output."""
    return REGION.sub(lambda found: f"{found[1]}{merged(found[2].split())}\n\n{found[3]}", page)


def merged(names: list[str]) -> str:
    """Tables of one header become one, with a row for each title. Other lines follow, once."""
    tables, notes = dict[str, str](), dict[str, None]()
    for name in names:
        text = (OUTPUT / f"{name}.md").read_text(encoding="utf-8")
        title = "".join(re.findall(r"\A# (.*)", text))
        # A note that was printed between two rows does not end their table.
        rows = "".join(line for line in text.splitlines(keepends=True) if line.startswith("|"))
        for header, body in TABLE.findall(rows):
            heading = f"| **{title}** |{' |' * (header.count('---') - 1)}\n" * bool(title)
            tables[header] = tables.get(header, header) + (heading + body if body else "")
        notes |= dict.fromkeys(re.findall(r"^[^|#\n].*", text, flags=re.M))
    return "\n" + "\n\n".join([*map(str.strip, tables.values()), *notes])
