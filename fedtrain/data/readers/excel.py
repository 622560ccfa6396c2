"""Workbooks of Excel and LibreOffice, which pandas reads with calamine."""

import re
import zipfile
from pathlib import Path
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.retries import is_storage_failure
from fedtrain.data import limits
from fedtrain.data.names import fold, listing, suggestion
from fedtrain.data.readers.rows import read_rows
from fedtrain.data.readers.tables import TableHints
from fedtrain.data.records import Records, as_text

_TWO_READINGS = re.compile(r"-?\d{1,3}\.\d{3}")


def read(path: Path, hints: TableHints) -> Records:
    sheet = _chosen(path, _sheets(path), hints.sheet)
    sheet = sheet.loc[:, (sheet != "").any()]  # A table need not start in column A.
    rows = ([_text(cell) for cell in row] for row in sheet.itertuples(index=False, name=None))
    return read_rows(path, enumerate(rows, 1), hints).records(hints, delimiter=None)


def _sheets(path: Path) -> dict[str, Any]:
    """Returns the sheets that are not empty."""
    import pandas as pd

    try:
        _check_size(path)
        with path.open("rb") as file:
            sheets = pd.read_excel(
                file, None, header=None, dtype=object, na_filter=False, engine="calamine"
            )
    except ImportError as error:
        raise UsageError(
            f"{path} is a workbook, and reading one takes an extra. Save the sheet as CSV or, in "
            'the fedtrain folder, run: pip install ".[excel]"'
        ) from error
    except Exception as error:  # calamine's errors have no base among Python's own.
        if isinstance(error, UsageError) or is_storage_failure(error):
            raise
        raise UsageError(
            f"{path} cannot be read as a workbook ({error}). It may be damaged, or have a "
            "password. Save the sheet as CSV."
        ) from error
    return {name: sheet for name, sheet in sheets.items() if (sheet != "").any(axis=None)}


def _check_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > (limit := limits.expansion_limit(path.stat().st_size, limits.MAX_TEXT_BYTES)):
            raise UsageError(
                f"{path} unpacks to over {limits.in_units(limit)}, the limit for it. "
                "Save the sheet as CSV."
            )


def _chosen(path: Path, sheets: dict[str, Any], wanted: str | None) -> Any:
    if not sheets:
        raise UsageError(f"{path} is empty. Check that it is the right file.")
    if len(sheets) == 1:  # Whatever its name, since --sheet may be meant for another workbook.
        return next(iter(sheets.values()))
    if wanted is None:
        raise UsageError(
            f"{path} has the sheets {listing(sheets, 20)}. Which one holds the data? "
            f'Name it, as in --sheet="{next(iter(sheets))}".'
        )
    for name, sheet in sheets.items():
        if fold(name) == fold(wanted):
            return sheet
    raise UsageError(
        f"{path} has no sheet {wanted!r} with data, which --sheet asks for. "
        + suggestion(wanted, list(sheets))
    )


def _text(cell: Any) -> str:
    text = as_text(cell)
    # A stored 1.234 has one reading, unlike that text. A further 0 keeps it so.
    return text + "0" if isinstance(cell, float) and _TWO_READINGS.fullmatch(text) else text
