"""`imgsvd decompress`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import click

from imgsvd import codec, io
from imgsvd.batch.job import Job
from imgsvd.batch.plan import Destination, OutputNaming
from imgsvd.cli import images
from imgsvd.cli.batch import Batch, CommandResult, make_output_record
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.options import RANK, make_option_type, make_out_option
from imgsvd.image import metrics
from imgsvd.image.stream import Stream
from imgsvd.io.input_file import InputFile
from imgsvd.io.reading import apply_read_options, find_format
from imgsvd.report.labels import format_ranks
from imgsvd.report.text import format_bytes, format_count
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import ImgsvdError


@dataclass(frozen=True)
class DecompressOptions:
    frames: slice | None
    rank: int | None
    quality: int | None
    keep_exif: bool
    recover: bool = False

    @property
    def tag(self) -> str:
        rank = f".r{self.rank}" if self.rank else ""
        frames = f".f{self.frames.start}-{self.frames.stop or 'end'}" if self.frames else ""
        return f".decoded{rank}{frames}"


def _parse_frames(text: str) -> slice:
    if match := re.fullmatch(r"([0-9]{1,18})?:([0-9]{1,18})?", text.strip()):
        start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
        if stop is None or start < stop:
            return slice(start, stop)
    raise ImgsvdError(f"expected A:B with A < B, got {text!r}; 0:10 selects the first ten frames")


@define_batch_command(is_lightweight=True)
@click.option(
    "--frames", type=make_option_type("A:B", _parse_frames), help="Decode frames A to B-1, from index 0."
)
@click.option("-r", "--rank", type=RANK, help="Decode a --rank or --energy file at a lower rank.")
@click.option("--quality", type=click.IntRange(1, 100), metavar="Q", help="JPEG, WebP or AVIF quality.")
@click.option("--recover", is_flag=True, help="Write each run of intact frames of a damaged file.")
@make_out_option("A file, a directory, or - for standard output.  [default: next to each input]")
@images.make_format_option(io.WRITE_EXTENSIONS, default="png, or tif if PNG would lose information")
@images.keep_exif_option
def run_decompress(
    batch: Batch,
    frames: slice | None,
    rank: int | None,
    quality: int | None,
    recover: bool,
    out: str | None,
    format: str | None,
    keep_exif: bool,
) -> None:
    """Decode .isvd files to images.

    \b
    Examples:
      imgsvd decompress photo.jpg.isvd
      imgsvd decompress small/ -o restored/ --format jpg --quality 90
      imgsvd decompress recording.tif.isvd --frames 100:110 -o event.tif
      imgsvd decompress interrupted.isvd --recover
    """
    destination = Destination.parse_option(out)
    extension = images.get_requested_extension(destination, format, io.WRITE_EXTENSIONS)
    if quality and extension not in io.QUALITY_EXTENSIONS:
        raise click.UsageError(f"--quality {quality} requires JPEG, WebP or AVIF output; try --format jpg")
    options = DecompressOptions(frames, rank, quality, keep_exif, recover)
    extensions = (extension,) if extension else images.DEFAULT_EXTENSIONS
    naming = OutputNaming((options.tag,), extensions, removed_extension=images.ISVD_EXTENSION)
    is_streaming = extension in (None, *io.STREAMED_EXTENSIONS)
    batch.plan_inputs(destination, naming, extensions=[images.ISVD_EXTENSION], is_streaming=is_streaming)
    for _, results in batch.iter_results(partial(decompress_file, options)):
        for result in results:
            batch.print_result(result)


def decompress_file(options: DecompressOptions, job: Job) -> list[CommandResult]:
    with _open_input(job, options) as (stream, ranks, lost_ranges):
        if options.rank and options.rank > (max_rank := max(ranks)):
            job.notes.append(f"{job.file}: rank {options.rank} is lowered to {max_rank}, the file's rank")
        runs = _plan_runs(job, stream, options.frames, lost_ranges)
        return [
            _write_run(options, job, index, stream.select_frames(run), ranks)
            for index, run in enumerate(runs)
        ]


def _write_run(
    options: DecompressOptions, job: Job, index: int, stream: Stream, stored_ranks: tuple[int, ...]
) -> CommandResult:
    quality = _save_output(options, job, index, stream)
    output, ranks = job.written_outputs[-1], [min(rank, options.rank or rank) for rank in stored_ranks]
    frame_count = stream.layout.frames_shape[0]
    fields = {"frames": frame_count, "rank": max(ranks, default=None), "ranks": ranks or None}
    record = {**make_output_record(job, output, fields), **(quality._asdict() if quality else {})}
    rank_labels = [format_ranks(ranks)] if ranks else []
    labels = [*images.format_stream_labels(stream), *rank_labels, format_bytes(output.size)]
    if quality:
        labels.append(f"{images.format_quality_metrics(quality, stream)} against the decoded pixels")
    return CommandResult(record, f"{output.file}: {', '.join(labels)}")


@contextmanager
def _open_input(
    job: Job, options: DecompressOptions
) -> Iterator[tuple[Stream, tuple[int, ...], list[range]]]:
    """Yield the input of `job` at the requested rank, the ranks stored in the file, and its lost frames."""
    with InputFile(job.paths[0]) as file:
        file_format = find_format(file)
        if not (file_format.name == "ISVD" if file_format else options.recover and job.input_bytes):
            cause = "this is not an .isvd file" if job.input_bytes else "the file is empty"
            remedy = ", or use --recover if it is damaged" if job.input_bytes and not file_format else ""
            raise ImgsvdError(f"{cause}; pass a file written by imgsvd compress{remedy}")
        if not job.stack_files:
            detect_changes = (
                nullcontext if options.recover else file.detect_changes
            )  # it may still be growing
            with detect_changes():
                decoder = codec.Decoder(
                    file, rank=options.rank, max_samples=job.settings.max_samples, recover=options.recover
                )

            def read_block(frames: slice, rows: slice) -> Array:
                with detect_changes():  # raises before the output is renamed to its final path
                    return decoder.stream.source(frames, rows)

            stream = apply_read_options(replace(decoder.stream, source=read_block), job.settings.read_options)
            yield stream, decoder.header.ranks, decoder.lost_ranges
            return
    if options.rank or options.recover:
        option = f"--rank {options.rank}" if options.rank else "--recover"
        raise ImgsvdError(f"{option} cannot be combined with --stack; omit one of them")
    with job.open_input() as stream:
        yield stream, (), []


def _plan_runs(job: Job, stream: Stream, frames: slice | None, lost_ranges: list[range]) -> list[slice]:
    """Return the runs of intact frames among `frames`. If any frame is lost, name an output for each run."""
    frame_count, frames = stream.layout.frames_shape[0], frames or slice(0, None)
    if frames.start < frame_count < (frames.stop or 0):
        job.notes.append(f"{job.file}: --frames exceeds the file's {format_count(frame_count, 'frame')}")
    start, stop, _ = frames.indices(frame_count)
    gaps = [
        bound
        for lost in lost_ranges
        if lost.start < stop and start < lost.stop
        for bound in (lost.start, lost.stop)
    ]
    if not gaps:
        return [frames]
    runs = [slice(*run) for run in batched([start, *gaps, stop], 2, strict=True) if run[0] < run[1]]
    if not runs:
        raise ImgsvdError("no frame is intact; read intact regions with imgsvd.open(path, recover=True)")
    if job.settings.stdout_path and len(runs) > 1:
        raise ImgsvdError(f"standard output takes one of the {len(runs)} runs of intact frames; add --frames")
    job.output_stems = {i: f"{job.output_stems[0]}.f{run.start}-{run.stop}" for i, run in enumerate(runs)}
    return runs


def _save_output(options: DecompressOptions, job: Job, index: int, stream: Stream) -> metrics.Quality | None:
    """Write `stream`. For a lossy format, return the output's quality relative to the decoded pixels."""
    if not images.is_lossy(images.choose_output_extension(job, stream), options.quality):
        images.save_stream(job, stream, index, keep_exif=options.keep_exif)
        return None
    picture = stream.load()
    saved = images.save_picture(job, picture, index, keep_exif=options.keep_exif, quality=options.quality)
    return metrics.compute_quality(picture, saved)
