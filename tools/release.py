"""Keep the examples in a release's user docs, for the tests: python -m tools.release COMMIT"""

import json
import re
import subprocess
import sys
from pathlib import Path

KEPT = Path(__file__).parents[1] / "tests" / "released.json"
PAGES = re.compile(r"README\.md|docs/(?!architecture).*\.md")


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout


def examples(page: str) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page, flags=re.M | re.S)


def released(commit: str) -> dict[str, object]:
    """Each page's examples, and the commands that the pages show."""
    names = filter(PAGES.fullmatch, git("ls-tree", "-r", "--name-only", commit).splitlines())
    pages = {name: git("show", f"{commit}:{name}") for name in names}
    shell = "".join(
        block
        for page in pages.values()
        for block in re.findall(r"^```(?:sh|bash)\n(.*?)^```", page, re.M | re.S)
    )
    return {
        "commit": commit,
        "examples": {name: examples(page) for name, page in pages.items() if examples(page)},
        "commands": re.findall(r"^mechkit .*", shell.replace("\\\n", ""), flags=re.M),
    }


if __name__ == "__main__":
    KEPT.write_text(json.dumps(released(sys.argv[1]), indent=1) + "\n", encoding="utf-8")
