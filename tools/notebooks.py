"""Run the notebooks, and keep small still outputs in them: python -m tools.notebooks [FILE ...]"""

import ast
import base64
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from IPython import display
from PIL import Image

import mechkit as mk
from mechkit.figures.paper import print_chart
from mechkit.figures.sizes import Size

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
DPI, WIDEST = 120, 900


def execute(cells: list[dict[str, Any]], *, quick: bool = False) -> Iterator[tuple[dict, str, Any]]:
    """Each code cell, what it printed, and the value of its last line.

    A cell that sets the size of a long run names a smaller one in its metadata, as `quick`.
    """
    namespace: dict[str, Any] = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        code = ast.parse((quick and cell["metadata"].get("quick")) or "".join(cell["source"]))
        last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else ast.Constant(None)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "<cell>", "exec"), namespace)
            value = eval(ast.unparse(last), namespace)
        yield cell, printed.getvalue(), value


def _outputs(printed: str, value: Any) -> Iterator[dict[str, Any]]:
    drawn = value.data if isinstance(value, display.Image) else None
    if isinstance(shown := getattr(value, "map", value), mk.Result):  # an explorer shows its map
        printed += f"{shown}\n"
        drawn = print_chart(shown.chart(), "png", Size(), dpi=DPI, tell=lambda _: None)
    elif value is not None and not drawn and not hasattr(value, "to_plotly_json"):
        printed += f"{value!r}\n"
    if printed:
        yield {"name": "stdout", "output_type": "stream", "text": printed.splitlines(True)}
    if drawn:
        picture = Image.open(io.BytesIO(drawn)).convert("RGB")
        picture.thumbnail((WIDEST, picture.height))
        picture.quantize(256).save(small := io.BytesIO(), "png", optimize=True)
        data = {"image/png": base64.b64encode(small.getvalue()).decode()}
        yield {"data": data, "metadata": {}, "output_type": "display_data"}


def main(files: list[Path]) -> None:
    for file in (file.resolve() for file in files):
        notebook = json.loads(file.read_bytes())
        with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            for number, (cell, printed, value) in enumerate(execute(notebook["cells"]), start=1):
                cell.update(execution_count=number, outputs=list(_outputs(printed, value)))
        file.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])) or NOTEBOOKS)
