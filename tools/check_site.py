"""Check the built manual as a reader meets it: python -m tools.check_site FOLDER"""

import re
import sys
from pathlib import Path


def faults(site: Path) -> list[str]:
    commands, api = (
        (site / f"docs/{n}.html").read_text(encoding="utf-8") for n in ("commands", "api")
    )
    dashed = re.findall("\N{EN DASH}[a-z]+", commands)
    found = [f"The flag {flag} cannot be copied." for flag in dashed]
    targets = set(re.findall(r'<a class="reference internal" href="#(mk[^"]*)"><code', api))
    found += [f"Nothing is at #{name}." for name in targets - set(re.findall(r'id="([^"]*)"', api))]
    served = re.findall(r"\]\((.*)\)", (site / "llms.txt").read_text(encoding="utf-8"))
    found += [
        f"llms.txt names {page}, which is missing." for page in served if not (site / page).exists()
    ]
    return found + ["The reference links no name."] * (not targets)


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
