"""`imgsvd report`."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from imgsvd.batch.job import STDIO_PATH, Job
from imgsvd.batch.plan import Destination, OutputNaming
from imgsvd.cli.batch import Batch
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import list_rank_notes, make_format_option
from imgsvd.cli.options import PATH, RankOptions, add_rank_options, make_out_option
from imgsvd.cli.terminal import format_text_table
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report.columns import MeasurementTable, build_terminal_tables
from imgsvd.report.labels import CENTERED_NOTE, describe_source
from imgsvd.report.measure import MEASUREMENT_COLUMNS, EstimatedMeasurement, Measurement, measure_sweep
from imgsvd.report.source import ImageSource
from imgsvd.report.tables import TABLE_EXTENSIONS, serialize_table
from imgsvd.report.text import ESTIMATE_PREFIX, format_bytes, truncate_middle

if TYPE_CHECKING:
    from imgsvd.report.html.overview import OverviewEntry

PAGE_EXTENSION = ".html"
PLOT_NAMES = ("spectrum", "bounds", "sizes")
TERMINAL_WIDTH = 80
ESTIMATE_NOTE = f"{ESTIMATE_PREFIX} marks an estimate for a large image; --compare measures it instead"


@dataclass(frozen=True, kw_only=True)
class _ReportOptions:
    """The measurements and outputs to produce for each input."""

    ranks: RankOptions
    compare: bool
    estimate: bool
    linear: bool
    has_page: bool = False  # render a single-image HTML page
    overview_size: int = 0  # number of images on the overview page; 0 for no overview


class _FileReport(NamedTuple):
    rows: list[Measurement]
    lines: list[str]
    page: bytes | None
    entry: OverviewEntry | None


@define_batch_command()
@add_rank_options
@click.option(
    "--compare",
    is_flag=True,
    help="Measure scikit-image's SSIM, and the sizes of the patch method and of JPEG at the same PSNR.",
)
@click.option("--plots", type=PATH, metavar="DIRECTORY", help="Write three plots for each input.")
@click.option("--linear", is_flag=True, help="Use a linear rank axis in the spectrum plot.")
@make_format_option((".png", ".pdf", ".svg"), default="png; for --plots")
@make_out_option("A .csv or .json table, an .html page, or - for CSV on standard output.")
def run_report(
    batch: Batch,
    ranks: RankOptions,
    compare: bool,
    plots: Path | None,
    linear: bool,
    format: str | None,
    out: str | None,
) -> None:
    """Measure errors, bounds and sizes: a table, plots or a page.

    The table has a row for each file, rank and channel, and one for all channels. The page for a single image
    has a slider that reconstructs it at any rank; several images give a sortable overview. Pages and plots
    include the columns of --compare, which are estimated for a large image unless --compare is passed.

    \b
    Examples:
      imgsvd report photo.png --rank 5,20,80 --compare
      imgsvd report photo.png -o report.html
      imgsvd report photos/ --energy 0.99 -o table.csv --plots plots/
    """
    path, extension = _parse_output(out)
    has_plots = extension == PAGE_EXTENSION or plots is not None
    if format and not plots:
        remedy = "add --plots DIRECTORY, or pass a table or page to -o"
        raise click.UsageError(f"--format {format} applies only to plots; {remedy}")
    if linear and not has_plots:
        raise click.UsageError("--linear requires a spectrum plot; add --plots DIRECTORY or -o PAGE.html")
    estimate = not compare and extension not in TABLE_EXTENSIONS
    options = _ReportOptions(ranks=ranks, compare=compare or has_plots, estimate=estimate, linear=linear)
    tags = tuple(f".{kind}" for kind in PLOT_NAMES)
    naming = OutputNaming(tags, (f".{format or 'png'}",), inherits_time=False) if plots else None
    input_count = batch.plan_inputs(Destination(directory=plots), naming)
    if path and batch.reserve_outputs(path, is_text=True):
        batch.include_skipped_jobs()  # the table needs the rows of inputs whose plots exist
        if extension == PAGE_EXTENSION:
            is_single = input_count == 1 and not batch.has_directory_input
            options = replace(options, has_page=is_single, overview_size=0 if is_single else input_count)
        _write_combined_report(batch, options, path, extension)
    elif plots or not path:
        for job, result in batch.iter_results(partial(_report_file, options)):
            _print_report(batch, job, result, prints_tables=True)


def _write_combined_report(batch: Batch, options: _ReportOptions, path: Path, extension: str) -> None:
    """Write one table or HTML page to `path` for all inputs that were measured successfully."""
    results, failures = [], []
    for outcome in batch.iter_outcomes(partial(_report_file, options)):
        if outcome.value:
            _print_report(batch, outcome.job, outcome.value, prints_tables=path != STDIO_PATH)
            results.append(outcome.value)
        elif outcome.status == "failed":
            name = outcome.job.name  # replaces the path, so that the page has no parent directories
            reason = outcome.reason.replace(str(outcome.job.path), name)
            failures.append((name, reason.removeprefix(f"{name}: ")))
    if not results:
        return
    if options.overview_size:
        from imgsvd.plotting.plots import render_overview_plots
        from imgsvd.report.html.overview import render_overview_page

        title = batch.inputs[0].resolve().name if len(batch.inputs) == 1 else "Overview"
        entries = [result.entry for result in results if result.entry]
        plots = render_overview_plots(row for entry in entries for row in entry.total_rows.values())
        data = render_overview_page(title, entries, failures, plots)
    else:
        rows = (asdict(row) for result in results for row in result.rows)
        data = results[0].page or serialize_table(rows, MEASUREMENT_COLUMNS, extension)
    batch.save_output(path, data)
    batch.print_records([], f"{path}: {format_bytes(len(data))}")


def _print_report(batch: Batch, job: Job, result: _FileReport, *, prints_tables: bool) -> None:
    output_lines = [f"{file}: {format_bytes(size)}" for file, size in job.written_outputs]
    batch.print_records([asdict(row) for row in result.rows], *result.lines * prints_tables, *output_lines)


def _parse_output(out: str | None) -> tuple[Path | None, str]:
    destination = Destination.parse_option(out)
    extension = ".csv" if destination.file == STDIO_PATH else destination.extension or ""
    if out is not None and extension not in (*TABLE_EXTENSIONS, PAGE_EXTENSION):
        raise click.UsageError(
            f"-o must be a .csv, .json or .html file, got {out!r}; for plots use --plots DIRECTORY"
        )
    return destination.file, extension


def _report_file(options: _ReportOptions, job: Job) -> _FileReport:
    source = ImageSource(job.read_input(), job.name, job.file, job.input_bytes)
    source.picture.check_complete()
    sweep = RankSweep(source.picture, **asdict(options.ranks))
    rows = measure_sweep(source, sweep, compare=options.compare, estimate=options.estimate)
    page = entry = None
    if job.output_stems:
        _write_plots(job, sweep, rows, options.linear)
    if options.has_page:
        from imgsvd.plotting.plots import render_image_plots
        from imgsvd.report.html.page import render_image_page

        page = render_image_page(source, sweep, rows, render_image_plots(sweep, rows, linear=options.linear))
    if options.overview_size:
        from imgsvd.report.html.overview import build_overview_entry

        entry = build_overview_entry(source, sweep, rows, options.overview_size)
    job.notes += list_rank_notes(job, sweep) + [ESTIMATE_NOTE] * isinstance(rows[0], EstimatedMeasurement)
    return _FileReport(rows, _format_lines(source, rows), page, entry)


def _write_plots(job: Job, sweep: RankSweep, rows: list[Measurement], linear: bool) -> None:
    from imgsvd.plotting.plots import prepare_report_plots
    from imgsvd.plotting.style import draw_plot, render_figure

    plots = prepare_report_plots(job.name, sweep, rows, linear=linear)
    for index in job.output_stems:
        job.write_output(render_figure(draw_plot(plots[PLOT_NAMES[index]]), job.extensions[0]), index)


def _format_lines(source: ImageSource, rows: list[Measurement]) -> list[str]:
    return [
        truncate_middle(source.file or "", TERMINAL_WIDTH),
        ", ".join(describe_source(source)),
        *([CENTERED_NOTE] if rows[0].centered else []),
        "",
        *(line for table in build_terminal_tables(rows) for line in (*_format_table_lines(table), "")),
    ]


def _format_table_lines(table: MeasurementTable) -> list[str]:
    upper, _, lower = zip(*(column.heading.rpartition("\n") for column in table.columns), strict=True)
    rows = [[column.format_cell(row) for column in table.columns] for row in table.rows]
    return format_text_table(upper, [lower, *rows])
