"""The targets of `imgsvd compress`: from its options, by default, in file names and in existing outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from imgsvd import codec, io
from imgsvd.batch.job import Job
from imgsvd.cli.images import format_target_options, read_isvd_header
from imgsvd.cli.options import RankOptions, check_exclusive_options, format_as_option_error
from imgsvd.codec import Target
from imgsvd.codec.pipeline import choose_chunk_shape
from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.io.lossy import is_lossy_photograph
from imgsvd.utils.errors import ImgsvdError

DEFAULT_QUALITY = 85  # barely distinguishable from the original in a side-by-side comparison


def build_targets(ranks: RankOptions, lossless: bool, values: dict[str, Any]) -> tuple[Target, ...]:
    """Return one target for each output. `values` holds the options other than `ranks` and --lossless."""
    channel_ranks, color_space = values.pop("channel_ranks"), values.pop("color_space")
    settings = {name: values.pop(name) for name in ("error_unit", "effort", "chunks")}
    lists = {"rank": ranks.ranks, "energy": ranks.energies, "relative_error": ranks.relative_errors}
    check_exclusive_options(**lists, channel_ranks=channel_ranks)
    rules: list[dict[str, Any]] = [{name: value} for name in lists for value in lists[name] or ()]
    rules = [{"rank": channel_ranks}] if channel_ranks else rules
    if lossless and (rules or any(value is not None for value in values.values())):
        raise click.UsageError("--lossless cannot be combined with another target; omit one of them")
    values = ({"max_error": 0} if lossless else values) | {"center": ranks.center, "color_space": color_space}
    try:
        return tuple(Target(**rule, **values, **settings) for rule in rules or [{}])
    except ImgsvdError as error:
        raise click.UsageError(format_as_option_error(error)) from error


def format_target_tag(target: Target) -> str:
    """Return the part of an output's name that identifies `target`, which uses the rank method."""
    rank = "-".join(map(str, target.rank)) if isinstance(target.rank, tuple) else target.rank
    fraction = f".e{target.energy}" if target.energy else f".error{target.relative_error}"
    rule = f".r{rank}" if rank else fraction
    return rule.removesuffix(".0") + ".ycbcr" * (target.color_space == "ycbcr") + ".centered" * target.center


def resolve_target(requested: Target, job: Job, layout: Layout, metadata: Metadata) -> Target:
    """Return `requested` or, if it is empty, the default: lossy only if the input of `job` already is."""
    if requested.list_target_names():
        return requested
    if is_lossy_photograph(job.paths[0], layout, metadata):
        return Target(quality=DEFAULT_QUALITY, chunks=requested.chunks)
    return replace(requested, max_error=0)


def find_output_mismatch(
    targets: Sequence[Target], keep_exif: bool, job: Job, index: int, path: Path
) -> str | None:
    """Return why the .isvd file at `path` does not match the input of `job` and target `index`, or None."""
    header = read_isvd_header(path)
    layout, metadata = header.layout, header.metadata
    if _must_open_input(job, header, keep_exif):
        with job.open_input() as stream:
            layout, metadata = stream.layout, stream.metadata
    if (layout, str(metadata.nodata)) != (header.layout, str(header.metadata.nodata)):  # NoData may be NaN
        return "contains an image of another size or type"
    if metadata.attrs != header.metadata.attrs:
        return "contains another variable or other attrs"
    expected = resolve_target(targets[index], job, layout, metadata)
    if header.target != expected:
        actual = format_target_options(header.target) if header.target else "an unknown target"
        return f"was made with {actual}, not {format_target_options(expected)}"
    if (header.metadata.exif is not None) != (keep_exif and metadata.exif is not None):
        return f"was made {'without' if keep_exif else 'with'} --keep-exif"
    if expected.uses_rank_method or (
        header.grid.chunk_count == 1 and io.detect_format(job.paths[0]).name == "JPEG"
    ):
        return None
    grid = replace(
        header, chunk_shape=choose_chunk_shape(header, header.target, job.settings.max_samples)
    ).grid
    return None if grid == header.grid else "has other chunks than this --max-samples gives"


def _must_open_input(job: Job, header: codec.Header, keep_exif: bool) -> bool:
    """Return False if the input's sample count suffices: opening a non-streaming format decodes it."""
    options, layout = job.settings.read_options, header.layout
    is_count_sufficient = (
        not (options.gray or job.stack_files or layout.frame_axes)
        and (options.alpha, options.nodata, header.metadata.nodata) == (None,) * 3
        and layout.has_alpha == (layout.frames_shape[3] in (2, 4))
        and (header.metadata.exif is not None or not keep_exif)
        and not io.detect_format(job.path).supports_streaming
    )
    return not is_count_sufficient or job.count_samples() != math.prod(header.shape)
