"""`imgsvd sheet`."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from imgsvd.batch.job import Job, OutputFile
from imgsvd.batch.plan import Destination, OutputNaming
from imgsvd.cli.batch import Batch
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import get_requested_extension, list_rank_notes, make_format_option
from imgsvd.cli.options import (
    PSNR,
    QUALITY,
    SIZE,
    RankOptions,
    add_rank_options,
    make_list_option,
    make_option_type,
    make_out_option,
)
from imgsvd.plotting.sheet_rows import (
    TARGET_KEYWORDS,
    SheetOptions,
    SheetRow,
    TileMeasurement,
    build_sheet_row,
)
from imgsvd.report.source import ImageSource
from imgsvd.report.tables import TableRow
from imgsvd.report.text import format_bytes
from imgsvd.utils.errors import ImgsvdError

ANIMATION_EXTENSIONS = (".gif", ".webp")
EXTENSIONS = (".png", ".pdf", ".svg", *ANIMATION_EXTENSIONS)


def _parse_point(text: str) -> tuple[int, int]:
    coordinates = text.split(",")
    if len(coordinates) != 2 or not all(coordinate.strip().isdecimal() for coordinate in coordinates):
        raise ImgsvdError(
            f"expected a pixel as X,Y from the top left corner, got {text!r}; for example 320,200"
        )
    return int(coordinates[0]), int(coordinates[1])


@define_batch_command()
@add_rank_options
@make_list_option(
    "--quality", "qualities", item_type=QUALITY, help="A tile for each quality of compress, from 1 to 100."
)
@make_list_option("--psnr", "psnrs", item_type=PSNR, help="A tile for each PSNR, in decibels.")
@make_list_option("--size", "sizes", item_type=SIZE, help="A tile for each size, such as 40kB.")
@click.option("--layers", is_flag=True, help="Show each rank's last term under its partial sum.")
@click.option("--residuals", is_flag=True, help="Show each tile's error, on a common scale.")
@click.option(
    "--zoom", type=make_option_type("X,Y", _parse_point), help="Show a crop around this pixel, not resampled."
)
@click.option(
    "--frame",
    type=click.IntRange(0),
    metavar="N",
    help="Index of the stack frame to show, from 0.  [default: the frame with the highest contrast]",
)
@click.option("--numbers", is_flag=True, help="Label tiles with the stored number count r(m + n + 1).")
@click.option("--title/--no-title", default=True, help="Show the file name above the tiles.")
@click.option("--footer/--no-footer", default=True, help="Show the explanatory text under the tiles.")
@make_out_option(
    "A file for one combined sheet, or a directory for one sheet per input.  [default: next to each input]"
)
@make_format_option(EXTENSIONS, default="png")
def run_sheet(batch: Batch, ranks: RankOptions, out: str | None, format: str | None, **values: Any) -> None:
    """Draw a contact sheet of an image at several ranks or qualities.

    Each tile is labeled with its PSNR and .isvd size. Without an option that selects the tiles, the ranks
    are chosen from the image size. In gif or webp format, the sheet is an animation of the tiles.

    \b
    Examples:
      imgsvd sheet photo.png
      imgsvd sheet photo.jpg --quality 70,85,95 --zoom 320,200 --residuals
      imgsvd sheet photo.png --layers --no-title -o slide.pdf
      imgsvd sheet cat.png dog.png --rank 5,20,80 -o both.png
    """
    destination = Destination.parse_option(out)
    extension = get_requested_extension(destination, format, EXTENSIONS) or ".png"
    options = _build_options(ranks, values | {"is_animated": extension in ANIMATION_EXTENSIONS})
    if destination.file is not None:
        options = replace(options, image_count=batch.plan_inputs())
        _write_combined_sheet(batch, options, destination.file, extension)
        return
    batch.plan_inputs(destination, OutputNaming((".sheet",), (extension,), inherits_time=False))
    for job, tiles in batch.iter_results(partial(_write_file_sheet, options)):
        output = job.written_outputs[0]
        batch.print_records([_make_record(job, tiles, output)], f"{output.file}: {format_bytes(output.size)}")


def _build_options(ranks: RankOptions, values: dict[str, Any]) -> SheetOptions:
    """Return the sheet options, concatenating repeated list options such as --psnr 38,44 --psnr 50."""
    targets: dict[str, Any] = {
        name: [value for part in values[name] for value in part] or None for name in TARGET_KEYWORDS
    }
    rules = {name: value for name, value in asdict(ranks).items() if value is not None}
    try:
        return SheetOptions(**rules, **values | targets)
    except ImgsvdError as error:
        raise click.UsageError(str(error)) from error


def _write_combined_sheet(batch: Batch, options: SheetOptions, path: Path, extension: str) -> None:
    """Write one sheet to `path`, with a row for each readable input."""
    if batch.reserve_outputs(path) and (results := list(batch.iter_results(partial(_build_row, options)))):
        data = _render_sheet([row for _, row in results], options, extension)
        batch.save_output(path, data)
        output = OutputFile(str(path), len(data))
        records = [_make_record(job, row.measurements, output) for job, row in results]
        batch.print_records(records, f"{path}: {format_bytes(len(data))}")


def _write_file_sheet(options: SheetOptions, job: Job) -> list[TileMeasurement]:
    row = _build_row(options, job)
    job.write_output(_render_sheet([row], options, job.extensions[0]))
    return row.measurements


def _build_row(options: SheetOptions, job: Job) -> SheetRow:
    row, sweep = build_sheet_row(ImageSource(job.read_input(), job.name, job.file, job.input_bytes), options)
    job.notes += list_rank_notes(job, sweep) if sweep else []
    return row


def _render_sheet(rows: list[SheetRow], options: SheetOptions, extension: str) -> bytes:
    """Return the encoded sheet. Matplotlib is imported only in the process that renders it."""
    from imgsvd.plotting.animation import render_animation
    from imgsvd.plotting.sheet import draw_sheet
    from imgsvd.plotting.style import render_figure

    if options.is_animated:
        return render_animation(rows, options, extension)
    return render_figure(draw_sheet(rows, options), extension)


def _make_record(job: Job, tiles: list[TileMeasurement], output: OutputFile) -> TableRow:
    """Return the JSON record of a sheet. Each list in it has one entry per tile."""
    qualities = [tile.quality for tile in tiles]
    return {
        "file": job.file,
        "status": "done",
        "output": output.file,
        "ranks": [tile.ranks for tile in tiles],
        **{name: [getattr(quality, name) for quality in qualities] for name in ("psnr", "rmse", "max_error")},
        "isvd_bytes": [tile.isvd_bytes for tile in tiles],
        "output_bytes": output.size,
    }
