"""Helpers for commands that write images: format selection, saving, result labels and notes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from imgsvd import io
from imgsvd.batch.job import Job, OutputFile
from imgsvd.batch.plan import Destination
from imgsvd.cli.options import Callback
from imgsvd.image.layout import check_sample_count
from imgsvd.image.metrics import Quality
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.io.input_file import InputFile
from imgsvd.report.labels import describe_image, format_ranks
from imgsvd.report.text import format_number, format_psnr, is_exact

if TYPE_CHECKING:
    from imgsvd.codec import Header, Target
    from imgsvd.lowrank.decomposition import Decomposition
    from imgsvd.lowrank.sweep import RankSweep

ISVD_EXTENSION = ".isvd"

# The extensions that `io.choose_default_extension` may return for an image.
DEFAULT_EXTENSIONS = (".png", ".tif")
EQUIVALENT_EXTENSIONS = ({".jpg", ".jpeg"}, {".tif", ".tiff"})

# An energy that selects at most this rank retains little more than the mean brightness.
LOW_RANK_THRESHOLD = 3

keep_exif_option = click.option(
    "--keep-exif", is_flag=True, help="Keep EXIF data, which may include a location."
)


def make_format_option(extensions: Collection[str], default: str) -> Callable[[Callback], Callback]:
    """Return the --format option, which the command receives as `format: str | None`, without a dot."""
    names = sorted(extension[1:] for extension in extensions)
    return click.option(
        "-f",
        "--format",
        type=click.Choice(names, case_sensitive=False),
        metavar="FORMAT",
        help=f"One of {', '.join(names)}.  [default: {default}]",
    )


def get_requested_extension(
    destination: Destination, format: str | None, allowed: Collection[str]
) -> str | None:
    """Return the extension that -o or --format specifies, or None. It must be in `allowed`."""
    from_path, from_format = destination.extension, format and f".{format}"
    if from_path and from_path not in allowed:
        choices = " ".join(sorted(allowed))
        raise click.UsageError(f"this command cannot write {from_path}; -o must end in one of {choices}")
    if from_path and from_format and {from_path, from_format} not in ({from_path}, *EQUIVALENT_EXTENSIONS):
        raise click.UsageError(f"-o names a {from_path} file, but --format is {format}; omit one of them")
    return from_path or from_format or None


def save_picture(
    job: Job, picture: Picture, index: int = 0, *, keep_exif: bool = False, quality: int | None = None
) -> Picture:
    """Write output `index` of `job`, and return the stored image, re-read if the format is lossy."""
    output = save_stream(job, Stream.from_picture(picture), index, keep_exif=keep_exif, quality=quality)
    if is_lossy(choose_output_extension(job, picture), quality):
        color = io.read(job.get_output_path(output.file), max_samples=4 * picture.pixels.size).color
        return picture.with_color(color[..., : picture.color.shape[-1]])  # some formats store gray as RGB
    return picture


def save_stream(
    job: Job, stream: Stream, index: int = 0, *, keep_exif: bool = False, quality: int | None = None
) -> OutputFile:
    """Write `stream` as output `index` of `job`, block by block if the format supports it."""
    extension = choose_output_extension(job, stream)
    if extension.lower() not in io.STREAMED_EXTENSIONS:
        check_sample_count(stream.layout.shape, job.settings.max_samples)
    stream = io.apply_ome_suffix(stream, job.get_output_name(index, extension))
    with job.create_output(index, extension) as file:
        io.write_stream(file, stream, extension.lower(), keep_exif=keep_exif, quality=quality)
    job.record_dropped_metadata(*io.list_dropped_metadata(stream, extension.lower(), keep_exif))
    return job.written_outputs[-1]


def choose_output_extension(job: Job, image: Picture | Stream) -> str:
    """Return the extension that the user requested, or else the default for `image`."""
    return job.extensions[0] if len(job.extensions) == 1 else io.choose_default_extension(image)


def is_lossy(extension: str, quality: int | None) -> bool:
    """Return whether the output is lossy. WebP is lossy only if `quality` is set."""
    return extension.lower() in io.LOSSY_EXTENSIONS or quality is not None


def read_isvd_header(path: Path) -> Header:
    """Return the header of the .isvd file at `path`. Raise if the file changes during the read."""
    from imgsvd.codec import read_header

    with InputFile(path) as file, file.detect_changes():
        return read_header(file)


def iter_isvd_headers(job: Job) -> Iterator[Header]:
    """Yield the header of each input file of `job` that is in the .isvd format."""
    return (read_isvd_header(path) for path in job.paths if io.detect_format(path).name == "ISVD")


def format_stream_labels(stream: Stream) -> list[str]:
    """Return labels for the size and type of `stream`, and for its axes unless they are YX or YXC."""
    axes = stream.layout.axes
    return [*describe_image(stream), *([] if axes in ("YX", "YXC") else [f"axes {axes}"])]


def format_method_labels(method: str, factors: Decomposition | Header | None) -> list[str]:
    """Return labels for a coding method, such as "rank 20", "centered", "patch method" or "lossless"."""
    labels = []
    if factors and factors.ranks:
        labels = [format_ranks(factors.ranks), *["YCbCr"] * (factors.color_space == "ycbcr")]
        labels += ["centered"] * factors.centered
    if method != "rank":
        labels.append(method if method == "lossless" else f"{method} method")
    return labels


def format_target_options(target: Target) -> str:
    """Format `target` as the equivalent options of `imgsvd compress`."""
    keywords = target.to_keywords()
    if target.max_error == 0 and target.list_target_names() == ["max_error"]:
        keywords = {"lossless": True} | {
            name: value for name, value in keywords.items() if name != "max_error"
        }
    rank_name = "channel_ranks" if isinstance(target.rank, tuple) else "rank"
    return format_options({rank_name if name == "rank" else name: value for name, value in keywords.items()})


def format_options(keywords: Mapping[str, object]) -> str:
    """Format `keywords` as command-line options. The value True denotes a flag."""
    options = []
    for name, value in keywords.items():
        text = f"{value:.15g}" if isinstance(value, float) else value
        text = ",".join(map(str, value)) if isinstance(value, tuple) else text
        options.append(f"--{name.replace('_', '-')}" + f" {text}" * (value is not True))
    return " ".join(options)


def format_quality_metrics(quality: Quality, image: Picture | Stream) -> str:
    """Format the PSNR and maximum error, plus the peak and RMSE if `image` has more than 8 bits."""
    is_rounding_error = quality.rmse and is_exact(quality.psnr)
    text = "exact except for rounding" if is_rounding_error else f"PSNR {format_psnr(quality.psnr, 2)} dB"
    if image.layout.dtype.itemsize > 1:
        text += f" (peak {format_number(quality.peak)}, RMSE {format_number(quality.rmse)})"
    return f"{text}, largest error {format_number(quality.max_error)}"


def list_rank_notes(job: Job, sweep: RankSweep) -> list[str]:
    """Return notes that explain unexpectedly low ranks in `sweep`, for `Batch.print_notes`."""
    min_side = min(sweep.picture.frames.shape[1:3])
    notes = []
    for rule, step in zip(sweep.rules, sweep.steps, strict=True):
        if rule.rank is not None and rule.rank > min_side:
            notes.append(f"{job.file}: rank {rule.rank} is lowered to {min_side}, the shorter image side")
        elif rule.energy is not None and min(step.ranks) <= LOW_RANK_THRESHOLD and not step.centered:
            notes.append(
                f"energy {rule.energy} selected rank {LOW_RANK_THRESHOLD} or less, because a photograph's "
                "mean brightness alone holds about 90% of its energy; --center uses the variance instead"
            )
    return notes
