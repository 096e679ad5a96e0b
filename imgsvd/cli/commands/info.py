"""`imgsvd info`."""

import json
import math

import numpy as np

from imgsvd import codec, io
from imgsvd.batch.job import Job
from imgsvd.cli.batch import Batch, CommandResult
from imgsvd.cli.command import define_batch_command
from imgsvd.cli.images import format_method_labels, format_stream_labels, format_target_options
from imgsvd.image.labels import RESERVED_KEYS, get_dimension_names, get_labels, is_boolean, parse_value
from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from imgsvd.io.input_file import InputFile
from imgsvd.report.tables import TableRow
from imgsvd.report.text import format_bytes, format_count, format_number
from imgsvd.utils.progress import track_progress

MAX_CHANNEL_NAMES = 6  # in a text line; --json lists all names
MAX_ATTRS_CHARACTERS = 200  # in a text line; --json has all of attrs


@define_batch_command(is_lightweight=True)
def run_info(batch: Batch) -> None:
    """Describe images, stacks and .isvd files.

    Each line gives the size, dtype, axes, calibration, number of missing samples and other metadata. The
    checksums of an .isvd file are verified. Other files are read completely, as by any other command.

    \b
    Examples:
      imgsvd info photo.png recording.tif.isvd
      imgsvd info photos/ --json
    """
    batch.plan_inputs(is_streaming=True)
    for _, result in batch.iter_results(describe_file):
        batch.print_result(result)


def describe_file(job: Job) -> CommandResult:
    header, options = _read_verified_header(job), job.settings.read_options
    with job.open_input() as stream:
        is_unconverted = options.nodata is None and not options.gray
        missing_count = header.missing_count if header and is_unconverted else _count_missing(stream)
    layout, metadata = stream.layout, stream.metadata
    bits_per_pixel = 8 * job.input_bytes / math.prod(layout.frames_shape[:3])
    record = {
        "file": job.file,
        "status": "done",
        "bytes": job.input_bytes,
        "bits_per_pixel": bits_per_pixel,
        **_make_layout_record(layout),
        "missing": missing_count,
        **_make_metadata_record(metadata),
        "method": header and header.method,
        "target": header and header.target and header.target.to_keywords(),
        "absolute_bounds": header and header.target and (header.target.compute_absolute_bounds() or None),
        "rank": header and max(header.ranks, default=None),
        "ranks": header and (header.ranks or None),
        "centered": header and header.centered,
        "color_space": header.color_space if header and header.ranks else None,
    }
    shows_missing_count = missing_count or metadata.nodata is not None
    labels = [
        *format_stream_labels(stream),
        *(_format_coding_labels(header) if header else ()),
        f"{format_bytes(job.input_bytes)} ({format_number(float(f'{bits_per_pixel:.3g}'))} bits per pixel)",
        *([format_count(missing_count, "missing sample")] if shows_missing_count else []),
        *_format_metadata_labels(layout, metadata),
    ]
    return CommandResult(record, f"{job.file}: {', '.join(labels)}")


def _read_verified_header(job: Job) -> codec.Header | None:
    if job.stack_files or io.detect_format(job.path).name != "ISVD":
        return None
    with InputFile(job.path) as file, file.detect_changes():
        return codec.verify_file(file)


def _count_missing(stream: Stream) -> int:
    blocks = track_progress(stream.split_blocks(), "blocks")
    masks = (stream.read_picture(*block).missing for block in blocks)
    return sum(int(np.count_nonzero(mask)) for mask in masks if mask is not None)


def _make_layout_record(layout: Layout) -> TableRow:
    frame_count, height, width, channel_count = layout.frames_shape
    return {
        "width": width,
        "height": height,
        "channels": channel_count,
        "frames": frame_count,
        "shape": layout.shape,
        "axes": layout.axes,
        "dtype": layout.dtype.name,
        "has_alpha": layout.has_alpha,
    }


def _make_metadata_record(metadata: Metadata) -> TableRow:
    return {
        "nodata": metadata.nodata,
        "spacing": metadata.spacing and {axis: step._asdict() for axis, step in metadata.spacing.items()},
        "channel_names": metadata.channel_names,
        "attrs": metadata.attrs,
        "has_profile": metadata.icc_profile is not None,
        "has_exif": metadata.exif is not None,
        "cicp": metadata.cicp,
        "dpi": metadata.dpi,
        "metadata": list(dict.fromkeys(metadata.get_display_names().values())),
        "dropped": metadata.dropped,
    }


def _format_coding_labels(header: codec.Header) -> list[str]:
    labels, target = format_method_labels(header.method, header), header.target
    if target and not (isinstance(target.rank, int | tuple) or target.is_lossless):
        labels.append(f"made with {format_target_options(target)}")
    if target and target.unit_values:
        for name, bounds in target.compute_absolute_bounds().items():
            extremes = dict.fromkeys(map(format_number, (min(bounds), max(bounds))))
            labels.append(f"absolute {name} {' to '.join(extremes)}")
    return labels


def _format_metadata_labels(layout: Layout, metadata: Metadata) -> list[str]:
    """Return a label for each field of `metadata`: its value if that is short, otherwise its name."""
    labels = metadata.get_display_names()
    if metadata.nodata is not None:
        labels["nodata"] = f"NoData {metadata.nodata}"
    if metadata.spacing:
        steps = (f"{axis} {format_number(step)} {unit}" for axis, (step, unit) in metadata.spacing.items())
        labels["spacing"] = f"calibration ({', '.join(map(str.rstrip, steps))})"
    if metadata.channel_names and len(metadata.channel_names) <= MAX_CHANNEL_NAMES:
        labels["channel_names"] = f"channels ({', '.join(metadata.channel_names)})"
    if metadata.attrs:
        labels["attrs"] = _format_attrs(layout, metadata)
    if metadata.cicp:
        labels["cicp"] = f"CICP {'/'.join(map(str, metadata.cicp))}"
    if metadata.gamma:
        labels["gamma"] = f"gamma {format_number(metadata.gamma)}"
    if metadata.dpi:
        labels["dpi"] = " × ".join(dict.fromkeys(f"{round(dpi, 1):g}" for dpi in metadata.dpi)) + " dpi"
    if metadata.durations and (seconds := sum(metadata.durations) / 1000):
        labels["durations"] = f"{format_number(len(metadata.durations) / seconds)} frames per second"
    if metadata.loop is not None:
        labels["loop"] = format_count(metadata.loop, "play") if metadata.loop else "loops forever"
    return list(dict.fromkeys([*labels.values(), *metadata.dropped]))


def _format_attrs(layout: Layout, metadata: Metadata) -> str:
    """Return the user's attributes as JSON, after the name, dimensions and coordinates of a `DataArray`."""
    attrs = {key: value for key, value in (metadata.attrs or {}).items() if key not in RESERVED_KEYS}
    parts = ["Boolean"] * is_boolean(layout.dtype, metadata)
    if labels := get_labels(metadata):
        name, dimensions = parse_value(labels.get("name")), get_dimension_names(layout, metadata).values()
        parts.append(f"variable {'' if name is None else name}({', '.join(dimensions)})")
        parts += [f"coordinates ({', '.join(labels['coords'])})"] * bool(labels["coords"])
        attrs = (parse_value(labels.get("attrs")) or {}) | attrs
    parts += [f"attrs {json.dumps(attrs, ensure_ascii=False, default=str)}"] * bool(attrs)
    return ", ".join(part[:MAX_ATTRS_CHARACTERS] + "…" * (len(part) > MAX_ATTRS_CHARACTERS) for part in parts)
