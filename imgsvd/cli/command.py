"""The decorator that gives a command its inputs, shared options and exit status."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from imgsvd import io
from imgsvd.batch import job
from imgsvd.batch.job import STDIO_PATH, BatchSettings, format_error
from imgsvd.cli.batch import Batch
from imgsvd.cli.options import AXES, COUNT, NODATA, Callback, LocalPath
from imgsvd.cli.planning import RunOptions
from imgsvd.image.layout import MAX_SAMPLES
from imgsvd.utils.errors import ImgsvdError

# The shell convention for a command terminated by Ctrl-C: 128 + SIGINT.
SIGINT_EXIT_STATUS = 130

_SHARED_OPTIONS = (
    click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=LocalPath(readable=False)),
    click.option("--stack", is_flag=True, help="Read the inputs, in natural order, as frames of one stack."),
    click.option("--gray", is_flag=True, help="Convert to luminance first."),
    click.option("--alpha/--no-alpha", default=None, help="Whether the last channel is alpha."),
    click.option("--nodata", type=NODATA, help="The value that marks a missing sample."),
    click.option("--axes", type=AXES, help="The axes of a .npy array, such as TYX, YXC or TZCYX."),
    click.option("--variable", metavar="NAME", help="The variable of a netCDF file that has several."),
    click.option(
        "--max-samples", type=COUNT, default=MAX_SAMPLES, help="Maximum samples in memory.  [default: 1e9]"
    ),
    click.option("-j", "--jobs", type=COUNT, help="Parallel jobs.  [default: by cores and memory]"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster with a shared file system."),
    click.option("--overwrite", is_flag=True, help="Replace existing outputs. Inputs are never replaced."),
    click.option("--skip-existing", is_flag=True, help="Skip outputs that are up to date."),
    click.option("--json", is_flag=True, help="Print one line of JSON for each result."),
    click.option("-q", "--quiet", is_flag=True, help="Hide progress, notes, summary and written files."),
)


def define_batch_command(
    *, lists_larger_outputs: bool = False, is_lightweight: bool = False
) -> Callable[[Callback], click.Command]:
    """Return a decorator that turns `run_NAME(batch, **options)` into the Click command NAME.

    With `lists_larger_outputs`, the summary lists outputs that are larger than their inputs. `is_lightweight`
    selects the lower estimate of memory per sample.
    """

    def decorate(function: Callback) -> click.Command:
        @wraps(function)
        def run_command(**options: Any) -> None:
            with _create_batch(options, is_lightweight) as batch:
                try:
                    function(batch=batch, **options)
                except (ImgsvdError, OSError, MemoryError) as error:
                    batch.report_error(format_error(error))
                except KeyboardInterrupt:
                    batch.print_summary(lists_larger_outputs=lists_larger_outputs)
                    remedy = "; rerun with --skip-existing to write the remaining outputs"
                    batch.terminal.print_messages("interrupted" + remedy * batch.has_outputs)
                    raise click.exceptions.Exit(SIGINT_EXIT_STATUS) from None
                batch.print_summary(lists_larger_outputs=lists_larger_outputs)
            if batch.has_failed:
                raise click.exceptions.Exit(1)

        command = click.command(function.__name__.removeprefix("run_"))(run_command)
        for add_option in _SHARED_OPTIONS:  # on a `Command`, each appends its parameter
            add_option(command)
        return command

    return decorate


def _create_batch(options: dict[str, Any], is_lightweight: bool) -> Batch:
    """Remove the shared options from `options`, and return the batch that they describe."""

    def pop_options(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names}

    settings = BatchSettings(
        **pop_options("overwrite", "skip_existing"),
        read_options=io.ReadOptions(
            **pop_options("axes", "max_samples", "nodata", "alpha", "gray", "variable")
        ),
        bytes_per_sample=job.LIGHT_BYTES_PER_SAMPLE if is_lightweight else job.HEAVY_BYTES_PER_SAMPLE,
    )
    if settings.overwrite and settings.skip_existing:
        raise click.UsageError("pass --overwrite or --skip-existing, not both")
    inputs = [_parse_input_path(name) for name in options.pop("inputs")]
    return Batch(inputs, settings, RunOptions(**pop_options(*RunOptions._fields)))


def _parse_input_path(name: str) -> Path:
    is_file_named_dash = Path(name) == STDIO_PATH and name != str(STDIO_PATH)
    return Path(name).absolute() if is_file_named_dash else Path(name)
