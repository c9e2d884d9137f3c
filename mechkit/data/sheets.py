"""The cells of a workbook, as the person who filled them in sees them."""

import re
import warnings
from collections.abc import Callable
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
    errors, unlike = [], []
    for cell in _marked_cells(path, sheet.name):
        row, column = cell.row - 1 - top, cell.column - 1 - left
        if cell.data_type == "e":
            errors.append(f"{cell.coordinate} holds {cell.value}")
            continue
        text, as_shown = _formatted(rows[row][column], cell.number_format)
        texts[row][column] = text = text or texts[row][column]
        if not as_shown:
            unlike.append(f'{cell.coordinate}, of format {cell.number_format}, is read as "{text}"')
    if errors:
        notice(
            f"{path}: {len(errors):,} cell(s) hold an error, and are read as empty: {errors[0]}."
        )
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
            sheets = [sheet for sheet in map(book.get_sheet_by_name, shown) if sheet.height > 1]
    except (CalamineError, OSError) as error:
        raise MechkitError(f"{path} is not a whole workbook ({error}). Save it again.") from None
    if len(sheets) > 1:
        notice(
            f'{path} has {len(sheets)} sheets with rows; reading the first, "{sheets[0].name}". '
            "To read another, move it to the front."
        )
    return sheets[0] if sheets else None


def _marked_cells(path: Path, sheet: str) -> list[Any]:
    """Errors, and numbers and dates that have a format. Calamine tells of neither."""
    import openpyxl

    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of features that it would not save
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            book[sheet].reset_dimensions()  # some programs state them wrongly
            cells = (cell for row in book[sheet].rows for cell in row if cell.value is not None)
            return [
                cell
                for cell in cells
                if cell.data_type == "e"
                or (cell.data_type in "nd" and not AS_STORED.fullmatch(cell.number_format))
            ]
    except Exception as error:  # it refuses, in many ways, styles that Excel and calamine take
        notice(f"{path}: its formats cannot be read ({error}), so a cell shown as 50% is 0.5.")
        return []


def _formatted(value: Any, number_format: str) -> tuple[str | None, bool]:
    """The text in a plain format, and whether it is what is shown. No digit is rounded away."""
    if not (parts := DIGITS.fullmatch(number_format)) or not isinstance(value, int | float):
        return None, False
    zeros, decimals, percent = parts.groups("")
    # Excel keeps 15 digits; what lies past them is the error of binary fractions.
    number = Decimal(f"{abs(value):.15g}") * (100 if percent else 1)
    whole, _, fraction = f"{number.normalize():f}".partition(".")
    digits = f"{whole.zfill(len(zeros))}.{fraction.ljust(len(decimals), '0')}".rstrip(".")
    return f"{'-' * (value < 0)}{digits}{percent}", len(fraction) <= len(decimals)
