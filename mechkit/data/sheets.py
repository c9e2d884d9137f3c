"""The cells of a workbook, as the person who filled them in sees them."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from mechkit.data.grids import Line
from mechkit.messages import MechkitError, notice

DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # the number formats 000, 0.00 and 0.0%
AS_STORED = re.compile(r"general|@|yyyy-mm-dd( hh?:mm:ss)?|hh:mm:ss", re.IGNORECASE)


def sheet_lines(path: Path, as_text: Callable[[Any], str]) -> list[Line]:
    """The rows of the first visible sheet that has several."""
    if (sheet := _first_sheet(path)) is None:
        return []
    rows, (top, left) = sheet.to_python(), sheet.start
    texts = [[as_text(value).replace("\r\n", "\n") for value in row] for row in rows]
    unlike = []
    for cell in _marked_cells(path, sheet.name):
        if cell.data_type == "e":
            raise MechkitError(
                f"{path}, row {cell.row}, holds the error {cell.value} in cell {cell.coordinate}. "
                "Mend its formula, or clear the cell."
            )
        if cell.data_type == "f":
            raise MechkitError(
                f"{path}, row {cell.row}, has a formula with no saved value in cell "
                f"{cell.coordinate}. Open the workbook in a spreadsheet, and save it again."
            )
        row, column = cell.row - 1 - top, cell.column - 1 - left
        text, as_shown = _formatted(rows[row][column], cell.number_format)
        texts[row][column] = text = text or texts[row][column]
        if not as_shown:
            unlike.append(f'{cell.coordinate}, of format {cell.number_format}, is read as "{text}"')
    # A cell that is merged down several rows is stored in the first alone, and is seen in all.
    for (first, column), (last, last_column) in sheet.merged_cell_ranges or ():
        if column == last_column and first >= top and 0 <= column - left < sheet.width:
            for cells in texts[first - top + 1 : last - top + 1]:
                cells[column - left] = texts[first - top][column - left]
    if unlike:
        notice(
            f"{path}: {len(unlike):,} cell(s) are read as stored, not as shown: {unlike[0]}. "
            'For the text that is shown, save the sheet as "CSV UTF-8".'
        )
    return list(enumerate(texts, start=top + 1))


def _first_sheet(path: Path) -> Any:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(path) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            every = (book.get_sheet_by_name(name, load_merged_cells=True) for name in shown)
            sheets = [sheet for sheet in every if sheet.height > 1]
    except (CalamineError, OSError) as error:
        raise MechkitError(f"{path} is not a whole workbook ({error}). Save it again.") from None
    if len(sheets) > 1:
        notice(
            f'{path} has {len(sheets)} sheets with rows; reading the first, "{sheets[0].name}". '
            "To read another, move it to the front."
        )
    return sheets[0] if sheets else None


def _marked_cells(path: Path, sheet: str) -> list[Any]:
    """Errors, formulas that were never worked out, and numbers and dates that have a format.

    Calamine tells of none of these.
    """
    marked, valueless = [], set()
    for cell in _stored_cells(path, sheet, formulas=False):
        if cell.value is None:
            if cell.data_type == "n":  # a formula whose value is "" has the type of a text
                valueless.add(cell.coordinate)
        elif cell.data_type == "e" or (
            cell.data_type in "nd" and not AS_STORED.fullmatch(cell.number_format)
        ):
            marked.append(cell)
    written = _stored_cells(path, sheet, formulas=True) if valueless else ()
    return marked + [c for c in written if c.data_type == "f" and c.coordinate in valueless]


def _stored_cells(path: Path, sheet: str, *, formulas: bool) -> Iterator[Any]:
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of features that it would not save
            closing(openpyxl.load_workbook(path, read_only=True, data_only=not formulas)) as book,
        ):
            book[sheet].reset_dimensions()  # some programs state them wrongly
            yield from (cell for row in book[sheet].rows for cell in row if cell is not EMPTY_CELL)
    except Exception as error:  # it refuses, in many ways, styles that Excel and calamine take
        raise MechkitError(
            f"The formats of {path} cannot be read ({error}), so neither can what its cells show. "
            'Save it again in a spreadsheet, or as "CSV UTF-8".'
        ) from None


def _formatted(value: Any, number_format: str) -> tuple[str | None, bool]:
    """The text in a plain format, and whether it is what is shown. No digit is rounded away."""
    if not (parts := DIGITS.fullmatch(number_format)) or not isinstance(value, int | float):
        return None, False
    zeros, decimals, percent = parts.groups("")
    # Excel keeps 15 digits; what lies past them is the error of binary fractions.
    number = Decimal(f"{abs(value):.15g}") * (100 if percent else 1)
    whole, _, fraction = f"{number.normalize():f}".partition(".")
    digits = f"{whole.zfill(len(zeros))}.{fraction.ljust(len(decimals), '0')}".rstrip(".")
    return f"{'-' if value < 0 else ''}{digits}{percent}", len(fraction) <= len(decimals)
