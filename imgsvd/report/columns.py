"""The heading and format of each `Measurement` column, and their grouping into display tables."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from imgsvd.linalg.tolerance import EPSILON
from imgsvd.report import text
from imgsvd.report.labels import PATCH_METHOD, RANK_METHOD
from imgsvd.report.measure import Measurement, is_estimate, select_total_rows


class TableColumn(NamedTuple):
    name: str
    heading: str  # one or two lines
    format_value: Callable[[Any], str] = str

    def format_cell(self, row: Measurement) -> str:
        if (value := getattr(row, self.name)) is None:
            return ""
        # `peak` × `stored_numbers` bounds σ₁, to which rounding error is relative.
        has_residual = row.spectral_bound > 10 * EPSILON * row.peak * (row.stored_numbers or 0)
        match self.name:
            case "psnr":
                return text.format_decibels(value, 2, "", has_residual=has_residual)
            case "energy":
                return text.format_percentage(value, has_residual=has_residual)
            case "ssim":
                return text.format_ssim(value, row.psnr, is_estimate=is_estimate(row, "ssim"))
            case name if is_estimate(row, name):
                return text.ESTIMATE_PREFIX + text.format_rounded_bytes(value)
        return self.format_value(value)

    def get_sort_key(self, row: Measurement) -> str:
        """Return the exact value of this column in `row`, as text that JavaScript parses for sorting."""
        value = getattr(row, self.name)
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)


_COLUMNS = {
    column.name: column
    for column in (
        TableColumn("rank", "rank"),
        TableColumn("frame", "frame"),
        TableColumn("channel", "channel"),
        TableColumn("energy", "energy"),
        TableColumn("frobenius_error", "Frobenius\nerror", text.format_number),
        TableColumn("frobenius_bound", "Frobenius\nbound", text.format_number),
        TableColumn("spectral_error", "2-norm\nerror", text.format_number),
        TableColumn("spectral_bound", "2-norm\nbound", text.format_number),
        TableColumn("psnr", "PSNR\n(dB)"),
        TableColumn("rmse", "RMSE", text.format_number),
        TableColumn("max_error", "max\nerror", text.format_number),
        TableColumn("ssim", "SSIM"),
        TableColumn("stored_numbers", "stored\nnumbers", "{:,}".format),
        TableColumn("source_bytes", "source", text.format_bytes),
        TableColumn("isvd_bytes", RANK_METHOD.replace(" ", "\n"), text.format_bytes),
        TableColumn("png_bytes", "PNG", text.format_bytes),
        TableColumn("patch_bytes", PATCH_METHOD.replace(" ", "\n"), text.format_bytes),
        TableColumn("jpeg_bytes", "JPEG", text.format_bytes),
    )
}
_ERROR_COLUMNS = ("energy", "frobenius_error", "frobenius_bound", "spectral_error", "spectral_bound")
_QUALITY_COLUMNS = ("psnr", "rmse", "max_error", "ssim")
_SIZE_COLUMNS = ("isvd_bytes", "png_bytes", "patch_bytes", "jpeg_bytes")
ERRORS_TITLE, QUALITY_TITLE = "Errors and bounds", "Quality and size"

MAX_CHANNEL_COUNT = 12  # with more channels, per-channel rows appear only in CSV and JSON


class MeasurementTable(NamedTuple):
    """A subset of the columns that is narrow enough for a terminal or a printed page."""

    title: str
    columns: list[TableColumn]
    rows: Sequence[Measurement]


def build_image_tables(rows: Sequence[Measurement]) -> list[MeasurementTable]:
    """Return the quality table and the error table for the `rows` of one image.

    Per-channel rows are included if the image has 2 to `MAX_CHANNEL_COUNT` channels.
    """
    total_rows = select_total_rows(rows)
    channel_count = len(rows) // len(total_rows) - 1
    keys = ["rank"]
    if 1 < channel_count <= MAX_CHANNEL_COUNT:
        keys += ["frame", "channel"]
    else:
        rows = total_rows
    return [
        _build_table(QUALITY_TITLE, (*keys, *_QUALITY_COLUMNS, "stored_numbers", *_SIZE_COLUMNS), rows),
        _build_table(ERRORS_TITLE, (*keys, *_ERROR_COLUMNS), rows),
    ]


def build_terminal_tables(rows: Sequence[Measurement]) -> list[MeasurementTable]:
    """Return the error table and the quality table, which omits per-channel `rows` to fit 80 characters."""
    return [build_image_tables(rows)[1], build_image_tables(select_total_rows(rows))[0]]


def build_overview_tables(total_rows: Sequence[Measurement]) -> list[MeasurementTable]:
    """Return the quality table and the error table for `total_rows`, the "all" rows of several images."""
    return [
        _build_table(QUALITY_TITLE, ("rank", *_QUALITY_COLUMNS, "source_bytes", *_SIZE_COLUMNS), total_rows),
        _build_table(ERRORS_TITLE, ("rank", *_ERROR_COLUMNS), total_rows),
    ]


def _build_table(title: str, column_names: Iterable[str], rows: Sequence[Measurement]) -> MeasurementTable:
    """Return a table of the columns in `column_names`, omitting those that are None in all `rows`."""
    nonempty_names = [name for name in column_names if any(getattr(row, name) is not None for row in rows)]
    return MeasurementTable(title, [_COLUMNS[name] for name in nonempty_names], rows)
