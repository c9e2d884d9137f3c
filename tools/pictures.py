"""Draw the guides' pictures again, from their own examples: python -m tools.pictures [PAGE ...]"""

import contextlib
import re
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from tools.release import examples

ROOT = Path(__file__).parents[1]
# A page whose example opens a file that a recipe writes.
AFTER = {ROOT / "docs/dictionaries.md": ROOT / "hooks/dictionary.py"}


def draw(page: Path) -> None:
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    if not (names := re.findall(r'\.export\("(\w+\.png)"', text)):
        return
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        if page in AFTER:
            runpy.run_path(str(AFTER[page]))
        for example in examples(text):
            exec(example, namespace)
        for name in names:
            Image.open(name).convert("RGB").quantize().save(page.with_name(name), optimize=True)


if __name__ == "__main__":
    for named in sys.argv[1:] or sorted(ROOT.glob("docs/*.md")):
        draw(Path(named).resolve())
