"""`imgsvd compare`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from imgsvd import codec, io
from imgsvd.batch.inputs import find_inputs
from imgsvd.batch.job import Job
from imgsvd.batch.plan import Destination
from imgsvd.cli import options
from imgsvd.cli.batch import Batch
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import format_options, read_isvd_header
from imgsvd.image.metrics import ErrorStatistics
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.linalg.tolerance import EPSILON
from imgsvd.report.differences import (
    ComparisonInput,
    ImageComparison,
    compare_inputs,
    compute_relative_errors,
)
from imgsvd.report.text import format_count, format_number, format_psnr, format_ssim
from imgsvd.utils.errors import ImgsvdError

# Another machine may decode a PSNR or RMSE target this much worse; see docs/python.md.
STORED_TOLERANCE_DECIBELS = 0.001


class Thresholds(NamedTuple):
    max_error: float | None = None
    rmse: float | None = None
    psnr: float | None = None
    error_unit: str | None = None  # only if its value differs between channels

    def get_set_values(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class CheckedImage(NamedTuple):
    """A comparison, the thresholds that it was checked against, and a description of each failure."""

    file: str
    comparison: ImageComparison
    thresholds: Thresholds
    failures: list[str]


@define_batch_command(is_lightweight=True)
@click.option("--max-error", type=options.MAX_ERROR, help="Fail if any absolute error is larger.")
@click.option("--rmse", type=options.RMSE, help="Fail if the root mean squared error is larger.")
@click.option("--psnr", type=options.PSNR, help="Fail if the PSNR, in decibels, is lower.")
def run_compare(batch: Batch, max_error: float | None, rmse: float | None, psnr: float | None) -> None:
    """Compare images with their originals.

    The inputs are REFERENCE and IMAGE: two files, or two directories whose files are paired as compress names
    them. Without thresholds, each .isvd file is checked against the error target that it stores. The exit
    status is 1 if a threshold is exceeded, an image is absent, or shapes or missing samples differ.

    \b
    Examples:
      imgsvd compare recording.tif recording.tif.isvd
      imgsvd compare originals/ archive/ --max-error 4 --json
      imgsvd compare frames/ movie.isvd --stack
    """
    _plan_pairs(batch)
    for job, results in batch.iter_results(partial(compare_file, Thresholds(max_error, rmse, psnr))):
        for result in results:
            record = {
                "file": job.file,
                "status": "failed" if result.failures else "done",
                "image": result.file,
                **asdict(result.comparison),
                "thresholds": result.thresholds.get_set_values(),
                "ok": not result.failures,
            }
            batch.print_records([record], f"{result.file}: {_format_result(result)}")
        if failures := [f"{result.file}: {failure}" for result in results for failure in result.failures]:
            batch.mark_failed(job, "; ".join(failures))


def _plan_pairs(batch: Batch) -> None:
    """Plan a job for each reference. Its outputs are the existing images to compare with it."""
    if len(batch.inputs) != 2:
        raise click.UsageError(f"pass REFERENCE and IMAGE, got {format_count(len(batch.inputs), 'path')}")
    reference, image = batch.inputs
    if reference.resolve() == image.resolve():
        raise click.UsageError(f"REFERENCE and IMAGE must differ, got {str(image)!r} twice")
    batch.inputs = [reference]
    directory = image if image.is_dir() else None
    if not directory and batch.has_directory_input:
        raise click.UsageError(f"REFERENCE is a directory, but {str(image)!r} is not; for frames add --stack")
    batch.plan_inputs(Destination(directory=directory), is_streaming=True)
    pairs = _pair_files(batch.jobs, directory) if directory else ((job, str(image)) for job in batch.jobs)
    for job, file in pairs:
        job.output_stems[len(job.output_stems)] = file


def _pair_files(jobs: Sequence[Job], directory: Path) -> Iterator[tuple[Job, str]]:
    """Pair each image in `directory` with the job whose name is its longest prefix that ends at a dot."""
    job_by_name = {job.name: job for job in jobs}
    for image in find_inputs([directory], io.READ_EXTENSIONS, None):
        names = (image.name.rsplit(".", count)[0] for count in range(Path(image.name).name.count(".") + 1))
        matches = (job_by_name[name] for name in names if name in job_by_name)
        resolved = Path(image.file).resolve()
        if job := next((job for job in matches if job.path.resolve() != resolved), None):
            yield job, image.file


def compare_file(thresholds: Thresholds, job: Job) -> list[CheckedImage]:
    if not job.output_stems:
        raise ImgsvdError(f"IMAGE has no output for it, such as {job.name}.isvd")
    return [_check_image(job, file, thresholds) for file in job.output_stems.values()]


def _check_image(job: Job, file: str, thresholds: Thresholds) -> CheckedImage:
    path = job.settings.base_directory / file
    tolerance, units, parts = 0.0, None, list[ErrorStatistics]()
    if not thresholds.get_set_values():
        target, tolerance = _read_stored_target(path), STORED_TOLERANCE_DECIBELS
        error_unit = target.error_unit if (units := target.unit_values) else None
        thresholds = Thresholds(target.max_error, target.rmse, target.psnr, error_unit)

    def add_relative_errors(reference: Picture, image: Picture) -> None:
        if units:
            parts.append(compute_relative_errors(reference, image, units))

    comparison = compare_inputs(_as_input(job.paths, job), _as_input([path], job), None, add_relative_errors)
    max_error, rmse, psnr, unit_name = thresholds
    errors, failures = ErrorStatistics.combine(parts) if units else comparison, []
    if max_error is not None and errors.max_error > max_error * (1 + 4 * EPSILON * bool(units)):
        position = f"× {unit_name}" if units else f"at index {list(comparison.max_error_index)}"
        failures.append(f"the error {errors.max_error:.15g} {position} exceeds {max_error:.15g}")
    if rmse is not None and errors.rmse > rmse * 10 ** (tolerance / 20):
        failures.append(f"the RMSE {errors.rmse:.8g}{f' × {unit_name}' * bool(units)} exceeds {rmse:.15g}")
    if psnr is not None and comparison.psnr < psnr - tolerance:
        failures.append(f"the PSNR {comparison.psnr:.8g} dB is below {psnr:.15g} dB")
    if count := comparison.missing_mismatch_count:
        failures.append(f"{format_count(count, 'sample')} missing in only one image")
    return CheckedImage(file, comparison, thresholds, failures)


def _as_input(paths: Sequence[Path], job: Job) -> ComparisonInput:
    read_options = job.settings.read_options

    def open_stream(default_axes: str | None) -> AbstractContextManager[Stream]:
        merged = replace(read_options, axes=read_options.axes or default_axes)
        return io.open_stack(paths, merged) if len(paths) > 1 else io.open_stream(paths[0], merged)

    return ComparisonInput(open_stream, len(paths) > 1 or io.detect_format(paths[0]).name != "NPY")


def _read_stored_target(path: Path) -> codec.Target:
    """Return the target that the file at `path` meets, in absolute units unless they differ by channel."""
    if io.detect_format(path).name != "ISVD":
        return codec.Target()
    header = read_isvd_header(path)
    target = codec.Target(max_error=0) if header.method == "lossless" else header.target
    return (target or codec.Target()).to_absolute()


def _format_result(result: CheckedImage) -> str:
    comparison = result.comparison
    labels = [
        f"max error {format_number(comparison.max_error)}",
        f"RMSE {format_number(comparison.rmse)}",
        f"mean error {format_number(comparison.mean_error)}",
        f"PSNR {format_psnr(comparison.psnr, 2)} dB",
    ]
    if comparison.ssim is not None:
        ssim = format_ssim(comparison.ssim, comparison.psnr, is_estimate=comparison.is_ssim_estimated)
        labels.append(f"SSIM {ssim}")
    thresholds = result.thresholds.get_set_values()
    bounds = format_options(thresholds)
    conclusion = "FAIL" if result.failures else f"ok for {bounds}" if bounds else "no bound to check"
    line, dropped = f"{', '.join(labels)}; {conclusion}", ", ".join(comparison.dropped_metadata)
    return f"{line}; metadata dropped: {dropped}" if dropped else line
