"""CSV and JSON serialization of table rows, which prevents file names from being evaluated as formulas."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

import numpy as np

from imgsvd.utils.errors import ImgsvdError

type TableRow = Mapping[str, object]

TABLE_EXTENSIONS = (".csv", ".json")

# A spreadsheet evaluates a cell that starts with one of these as a formula (OWASP, "CSV Injection").
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def serialize_table(rows: Iterable[TableRow], columns: Sequence[str], extension: str) -> bytes:
    """Return the `columns` of `rows` as UTF-8 CSV or JSON. A value that is None or absent is left empty."""
    if extension.lower() not in TABLE_EXTENSIONS:
        raise ImgsvdError(f"the extension of a table must be .csv or .json, got {extension!r}")
    if extension.lower() == ".json":  # one object per line
        lines = (format_json_line({column: row.get(column) for column in columns}) for row in rows)
        return ("[\n" + ",\n".join(lines) + "\n]\n").encode()
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    writer.writerows([_to_csv_cell(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def format_json_line(row: TableRow) -> str:
    """Return `row` as strict, ASCII-only JSON, in which an infinite number becomes the string "Infinity"."""
    return json.dumps(_to_json_value(row), allow_nan=False)


def _to_builtin(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def _to_json_value(value: object) -> object:
    value = _to_builtin(value)
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _to_csv_cell(value: object) -> object:
    """Convert `value` for `csv.writer`. Text that looks like a formula gets an apostrophe."""
    value = _to_builtin(value)
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    return "'" + value if is_formula else value
