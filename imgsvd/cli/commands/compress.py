"""`imgsvd compress`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from imgsvd import codec, io
from imgsvd.batch.job import Job, JobOutcome
from imgsvd.batch.plan import Destination, OutputNaming
from imgsvd.cli import images, options
from imgsvd.cli.batch import Batch, CommandResult, make_incomplete_record, make_output_record
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import ISVD_EXTENSION
from imgsvd.cli.options import RankOptions, add_rank_options, make_out_option
from imgsvd.cli.targets import (
    DEFAULT_QUALITY,
    build_targets,
    find_output_mismatch,
    format_target_tag,
    resolve_target,
)
from imgsvd.codec import Target
from imgsvd.codec.target import is_8_bit_gray_or_color
from imgsvd.codec.writer import EncodingResult
from imgsvd.image import metrics
from imgsvd.image.stream import Stream
from imgsvd.io.lossy import read_jpeg_source
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.sweep import RankSweep, compute_total_energy_fraction
from imgsvd.report.tables import TABLE_EXTENSIONS, TableRow, serialize_table
from imgsvd.report.text import format_bytes, format_number
from imgsvd.utils.errors import ImgsvdError

EXTENSIONS = {ISVD_EXTENSION, *io.WRITE_EXTENSIONS}
COLUMNS = (
    *("file", "status", "output", "method", "rank", "ranks", "energy", "centered"),
    *("psnr", "rmse", "peak", "source_bytes", "output_bytes", "error", "max_error", "quality"),
    *("color_space", "clipped_fraction"),
)

RANK_NOTE = "at the same error, --psnr gives far smaller files than a rank does"
RECOMPRESSION_NOTE = (
    "the input is a lossy .isvd file, so the errors add: those reported are relative to its decoded samples, "
    "not to the original"
)
QUALITY_HINT = f"for a photograph, --quality {DEFAULT_QUALITY} gives a smaller file"
LOSSLESS_DEFAULT_NOTE = (
    "the default is lossless except for lossy photographs; --max-error gives smaller files"
)
LOSSLESS_FALLBACK_NOTE = "an output is lossless when lossless coding is the best way to meet its target"


@dataclass(frozen=True)
class CompressOptions:
    """The output format and one target for each output. Only the rank method allows several targets."""

    targets: tuple[Target, ...]
    extension: str
    keep_exif: bool


@define_batch_command(lists_larger_outputs=True, is_lightweight=True)
@click.option("--quality", type=options.QUALITY, help="Visual quality of an 8-bit image, 1 to 100.")
@click.option("--max-error", type=options.MAX_ERROR, help="Maximum absolute error of any sample.")
@click.option("--lossless", is_flag=True, help="Preserve every sample exactly.")
@click.option("--psnr", type=options.PSNR, help="Minimum PSNR, in decibels.")
@click.option("--rmse", type=options.RMSE, help="Maximum root mean squared error.")
@click.option("--size", type=options.SIZE, help="Maximum file size, such as 1.5MB.")
@click.option(
    "--error-unit",
    type=click.Choice(["absolute", "range", "noise"], case_sensitive=False),
    default="absolute",
    help="The unit of --max-error and --rmse: the samples' own, their maximum minus minimum, or each "
    "channel's noise standard deviation.  [default: absolute]",
)
@click.option(
    "--effort",
    type=click.Choice(["fast", "normal"], case_sensitive=False),
    default="normal",
    help="fast gives larger files in less time.  [default: normal]",
)
@click.option(
    "--chunks",
    type=options.make_list_type(options.COUNT),
    help="The shape of the units that are decoded: a length for each axis.",
)
@add_rank_options
@click.option(
    "--channel-ranks", type=options.make_list_type(options.RANK), help="A rank for each color channel."
)
@click.option(
    "--color-space",
    type=click.Choice(["rgb", "ycbcr"], case_sensitive=False),
    default="rgb",
    help="The channels that a rank applies to.  [default: rgb]",
)
@make_out_option("A file, a directory, or - for standard output.  [default: next to each input]")
@images.make_format_option(EXTENSIONS, default="isvd")
@images.keep_exif_option
@click.option("--report", type=options.PATH, metavar="FILE", help="Write the results as .csv or .json.")
def run_compress(
    batch: Batch,
    ranks: RankOptions,
    lossless: bool,
    out: str | None,
    format: str | None,
    keep_exif: bool,
    report: Path | None,
    **values: Any,
) -> None:
    """Compress images, stacks and video.

    Without a target, a single 8-bit JPEG, HEIC, AVIF or lossy WebP image uses --quality 85, which is hard to
    distinguish from the original, and all other inputs are stored losslessly. A JPEG is recompressed without
    loss if that is about as small. --max-error may be combined with --psnr or --rmse.

    The codec is an SVD across channels, bands or frames, followed by a lapped DCT for photographs, or by a
    wavelet transform for stacks and --max-error. --rank and --energy instead keep the leading singular values
    of each channel, which gives much larger files.

    \b
    Examples:
      imgsvd compress photo.jpg
      imgsvd compress photos/ --quality 80 -o small/ --report small.csv
      imgsvd compress recording.tif --max-error 4
      imgsvd compress recordings/ --max-error 0.5 --error-unit noise --effort fast
      imgsvd compress frames/ --stack --lossless -o movie.isvd
      imgsvd compress photo.png --rank 5,20,80 --format png
      imgsvd compress photo.png --color-space ycbcr --channel-ranks 40,10,10
    """
    destination = Destination.parse_option(out)
    extension = images.get_requested_extension(destination, format, EXTENSIONS) or ISVD_EXTENSION
    targets = build_targets(ranks, lossless, values)
    _check_formats(targets[0], extension, report)
    compression = CompressOptions(targets, extension, keep_exif)
    find_mismatch = partial(find_output_mismatch, targets, keep_exif) if extension == ISVD_EXTENSION else None
    naming = OutputNaming(_build_tags(compression), (extension,), find_mismatch=find_mismatch)
    batch.plan_inputs(destination, naming, is_streaming=not (targets[0].uses_rank_method or targets[0].size))
    report = report if report and batch.reserve_outputs(report) else None

    rows: list[TableRow] = []
    for outcome in batch.iter_outcomes(partial(compress_file, compression)):
        for result in outcome.value or ():
            batch.print_result(result)
        if report:
            rows += _make_report_rows(outcome)
    if report:  # written directly, because the batch's byte total counts only images
        data = serialize_table(rows, COLUMNS, report.suffix)
        io.write_bytes(report, data, overwrite=batch.settings.overwrite, sources=batch.input_stats)


def _make_report_rows(outcome: JobOutcome[list[CommandResult]]) -> list[TableRow]:
    """Return a row for each skipped or written output, and a status row if `outcome` failed or has none."""
    job = outcome.job
    rows = [make_output_record(job, output, {}, "skipped") for output in job.skipped_outputs]
    rows += [result.record for result in outcome.value or ()]
    return rows if rows and outcome.status != "failed" else [*rows, make_incomplete_record(outcome)]


def _check_formats(target: Target, extension: str, report: Path | None) -> None:
    if extension != ISVD_EXTENSION and not target.uses_rank_method:
        raise click.UsageError(f"this target writes .isvd only; for {extension} use --rank or --energy")
    if report and report.suffix.lower() not in TABLE_EXTENSIONS:
        raise click.UsageError(f"--report must end in .csv or .json, got {report.name!r}")


def _build_tags(compression: CompressOptions) -> tuple[str, ...]:
    """Return the name tag of each output. A single .isvd file needs none: its header stores the target."""
    if compression.extension == ISVD_EXTENSION and len(compression.targets) == 1:
        return ("",)
    return tuple(map(format_target_tag, compression.targets))


def compress_file(compression: CompressOptions, job: Job) -> list[CommandResult]:
    compress = _compress_by_rank if compression.targets[0].uses_rank_method else _compress_stream
    stream, results = compress(compression, job)
    if compression.extension == ISVD_EXTENSION:
        job.record_dropped_metadata(*io.list_dropped_metadata(stream, ISVD_EXTENSION, compression.keep_exif))
    if any(header.method != "lossless" for header in images.iter_isvd_headers(job)):
        job.add_note(RECOMPRESSION_NOTE)
    return results


def _compress_stream(compression: CompressOptions, job: Job) -> tuple[Stream, list[CommandResult]]:
    (requested,) = compression.targets
    with job.open_input() as stream:
        target = resolve_target(requested, job, stream.layout, stream.metadata)
        if target.quality and not is_8_bit_gray_or_color(stream.layout):
            raise ImgsvdError(
                f"--quality is for 8-bit gray or color images, got {stream.layout.dtype} with shape "
                f"{stream.layout.shape} ({stream.layout.axes}); use --max-error, --rmse or --psnr instead"
            )
        with job.create_output() as file:
            encoding = codec.write_stream(
                file,
                stream,
                target,
                keep_exif=compression.keep_exif,
                max_samples=job.settings.max_samples,
                jpeg=read_jpeg_source(job.paths[0]),
            )
    result = _describe_last_output(job, stream, target, encoding)
    if target.is_lossless and not requested.list_target_names():
        if is_8_bit_gray_or_color(stream.layout) and stream.layout.color_shape[-1] == 3:
            result = result._replace(line=f"{result.line}; {QUALITY_HINT}")
        else:
            job.notes.append(LOSSLESS_DEFAULT_NOTE)
    if encoding.method == "lossless" and not target.is_lossless:
        job.notes.append(LOSSLESS_FALLBACK_NOTE)
    return stream, [result]


def _compress_by_rank(compression: CompressOptions, job: Job) -> tuple[Stream, list[CommandResult]]:
    """Write all pending outputs of `job` from a single decomposition."""
    targets = [compression.targets[index] for index in job.output_stems]
    sweep = RankSweep(
        job.read_input(),
        ranks=[target.rank for target in targets if target.rank] or None,
        energies=[target.energy for target in targets if target.energy] or None,
        relative_errors=[error for target in targets if (error := target.relative_error) is not None] or None,
        center=targets[0].center,
        color_space=targets[0].color_space,
    )
    stream, results = Stream.from_picture(sweep.picture), []
    for index, target, step in zip(job.output_stems, targets, sweep.steps, strict=True):
        encoding = _write_decomposition(compression, job, index, step)
        results.append(_describe_last_output(job, stream, target, encoding, step))
    job.notes += [*images.list_rank_notes(job, sweep), RANK_NOTE]
    if any(result.record["method"] == "lossless" for result in results):
        job.notes.append(LOSSLESS_FALLBACK_NOTE)
    return stream, results


def _write_decomposition(
    compression: CompressOptions, job: Job, index: int, step: Decomposition
) -> EncodingResult:
    """Write `step` as output `index`: its factors in an .isvd file, or its pixels in an image format."""
    if compression.extension == ISVD_EXTENSION:
        target = compression.targets[index]
        encoded = codec.encode_factors(step, keep_exif=compression.keep_exif, target=target)
        job.write_output(encoded.data, index)
        return encoded
    saved = images.save_picture(job, step.to_picture(), index, keep_exif=compression.keep_exif)
    return EncodingResult(b"", metrics.compute_quality(step.source, saved), "rank", step.ranks)


def _compute_clipped_fraction(step: Decomposition) -> float:
    """Return the fraction of the valid color samples of all channels that `step.to_picture` clips."""
    missing = step.source.missing_color
    weights = None if missing is None or missing.all() else np.sum(~missing, axis=(1, 2)).ravel()
    return float(np.average(step.compute_clipped_fractions(), weights=weights))


def _describe_last_output(
    job: Job, stream: Stream, target: Target, encoding: EncodingResult, step: Decomposition | None = None
) -> CommandResult:
    """Return the result for the latest output of `job`. `step` is set for the rank method."""
    output = job.written_outputs[-1]
    clipped = step and (0.0 if encoding.method == "lossless" else _compute_clipped_fraction(step))
    fields = {
        "method": encoding.method,
        "quality": target.quality,
        "rank": step and max(step.ranks),
        "ranks": step and step.ranks,
        "energy": step and (1.0 if encoding.method == "lossless" else compute_total_energy_fraction(step)),
        "centered": step and step.centered,
        "color_space": step and step.color_space,
        "clipped_fraction": clipped,
        **encoding.quality._asdict(),
    }
    fraction = output.size / job.input_bytes
    digit_count = 1 if fraction >= 0.01 else 2
    relative_size = f"{fraction:.{digit_count}%} of the input" if fraction <= 1 else "larger than the input"
    labels = [
        *([f"quality {target.quality:g}"] if target.quality else []),
        *images.format_method_labels(encoding.method, step),
        *([f"{format_number(float(f'{100 * clipped:.2g}'))}% of samples clipped"] if clipped else []),
        f"{format_bytes(output.size)} ({relative_size})",
        images.format_quality_metrics(encoding.quality, stream),
    ]
    return CommandResult(make_output_record(job, output, fields), f"{output.file}: {', '.join(labels)}")
