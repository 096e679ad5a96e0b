"""`ISVD`, a serializer for Zarr 3. Zarr finds it by its entry point, so a reader need not import it.

For a partial write Zarr decodes a chunk, merges the new samples, and encodes the result. A second lossy
encoding would add to the first error, so a chunk that may contain decoded samples is encoded losslessly.
"""

import asyncio
import math
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from imgsvd import codec
from imgsvd.codec.constants import SAMPLE_DTYPES
from imgsvd.codec.target import Effort
from imgsvd.image.layout import infer_layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.samples import cast_nodata
from imgsvd.utils.arrays import Array, BoolArray
from imgsvd.utils.errors import ImgsvdError, require_extra

with require_extra("zarr", "Zarr arrays"):
    from zarr.abc.buffer import Buffer, NDBuffer
    from zarr.abc.codec import ArrayBytesCodec

CODEC_NAME = "imgsvd.isvd"
# These methods of Zarr's codec protocol copy all chunks of a shard through one plain array, which loses the
# type `_DecodedArray`. Zarr uses them if another codec surrounds the shard, and in `FusedCodecPipeline` for
# an asynchronous store.
WHOLE_SHARD_METHODS = [
    f"ShardingCodec._{verb}_{kind}" for verb in ("decode", "encode") for kind in ("single", "sync")
]


class _DecodedArray(np.ndarray):
    """The type of a decoded chunk. Zarr's copies and transposes keep it, so it identifies a merged chunk."""


@dataclass(frozen=True, kw_only=True)
class ISVD(ArrayBytesCodec):
    """Stores each chunk of a Zarr array as an `.isvd` file; without a bound, losslessly.

    The bound holds against the values last written, because a partial write stores its chunk losslessly.

    Parameters
    ----------
    max_error : float, optional
        The maximum absolute error of any valid sample.
    rmse : float, optional
        The maximum root mean squared error of any chunk.
    nodata : number, optional
        The value that marks a missing sample. Like a nonzero `fill_value`, it is restored exactly, and no
        other sample is decoded as it.
    effort : {"normal", "fast"}
        As in `encode`.

    Examples
    --------
    >>> import zarr
    >>> from imgsvd.zarr import ISVD
    >>> movie = zarr.create_array({}, shape=(20, 32, 32), dtype="u2", serializer=ISVD(max_error=4))
    >>> movie[:] = 900
    >>> int(movie[5, 0, 0])
    900
    """

    is_fixed_size = False

    max_error: float | None = None
    rmse: float | None = None
    nodata: float | None = None
    effort: Effort = "normal"
    _is_in_whole_shard: bool = field(default=False, repr=False, compare=False)
    # The chunk shapes that were decoded as part of a whole shard. Evolved copies share this set.
    _copied_shapes: set[tuple[int, ...]] = field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        bounds = codec.Target(max_error=self.max_error, rmse=self.rmse, effort=self.effort).to_keywords()
        nodata = Metadata(nodata=self.nodata).nodata
        is_finite = nodata is not None and math.isfinite(nodata)  # NaN and infinities are always restored
        for name, value in (bounds | {"nodata": nodata if is_finite else None}).items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        nodata = {} if self.nodata is None else {"nodata": self.nodata}
        return {"name": CODEC_NAME, "configuration": self._target.to_keywords() | nodata}

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        if (native_dtype := dtype.to_native_dtype().newbyteorder("=")) not in SAMPLE_DTYPES:
            raise ImgsvdError(
                f"dtype must be an integer or float type of at most 64 bits, got {native_dtype}"
            )
        if self.nodata is not None and cast_nodata(native_dtype, self.nodata) is None:
            raise ImgsvdError(f"nodata must be a value of the dtype {native_dtype}, got {self.nodata}")

    def evolve_from_array_spec(self, array_spec: Any) -> Self:
        """Record the caller, which is not visible later if a shard's own pipeline uses a thread pool."""
        return replace(self, _is_in_whole_shard=_is_called_for_whole_shard())

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError(f"the encoded size of {input_byte_length} bytes depends on the samples")

    @property
    def _target(self) -> codec.Target:
        is_lossless = self.max_error is None and self.rmse is None
        return codec.Target(
            max_error=0 if is_lossless else self.max_error, rmse=self.rmse, effort=self.effort
        )

    # Zarr's `ArrayBytesCodec` and `SupportsSyncCodec` prescribe the next four methods.

    async def _encode_single(self, chunk_array: NDBuffer, chunk_spec: Any) -> Buffer:
        serializer = self.evolve_from_array_spec(chunk_spec)
        return await asyncio.to_thread(serializer._encode_sync, chunk_array, chunk_spec)

    async def _decode_single(self, chunk_bytes: Buffer, chunk_spec: Any) -> NDBuffer:
        serializer = self.evolve_from_array_spec(chunk_spec)
        return await asyncio.to_thread(serializer._decode_sync, chunk_bytes, chunk_spec)

    def _encode_sync(self, chunk_array: NDBuffer, chunk_spec: Any) -> Buffer:
        samples = np.asarray(chunk_array.as_numpy_array())
        axis_lengths = [length for length in samples.shape if length > 1]
        shape = axis_lengths if len(axis_lengths) <= 5 else [-1, *axis_lengths[-4:]]
        samples = samples.reshape([1] * (2 - len(shape)) + shape)
        picture = Picture(samples, axes=infer_layout(samples.shape, samples.dtype, assume_frames=True).axes)
        is_exact = self._target.is_lossless or self._may_contain_decoded_samples(chunk_array, chunk_spec)
        data = None if is_exact else self._encode_to_bounds(picture, chunk_spec.fill_value)
        data = data or codec.encode(picture, effort=self.effort)
        buffer: Buffer = chunk_spec.prototype.buffer.from_bytes(data)
        return buffer

    def _decode_sync(self, chunk_bytes: Buffer, chunk_spec: Any) -> NDBuffer:
        if self._is_in_whole_shard or _is_called_for_whole_shard():
            self._copied_shapes.add(chunk_spec.shape)
        size = math.prod(chunk_spec.shape)
        pixels = codec.decode(chunk_bytes.to_bytes(), max_samples=size).pixels
        if pixels.size != size:
            raise ImgsvdError(f"a chunk of this array must have {size:,} samples, got {pixels.size:,}")
        return _wrap_decoded(pixels.reshape(chunk_spec.shape), chunk_spec)

    def _may_contain_decoded_samples(self, chunk_array: NDBuffer, chunk_spec: Any) -> bool:
        probe = _wrap_decoded(np.zeros(1), chunk_spec).copy()  # a custom `NDBuffer` need not keep the type
        if _has_decoded_type(chunk_array) or not _has_decoded_type(probe):
            return True
        is_in_whole_shard = self._is_in_whole_shard or _is_called_for_whole_shard()
        return is_in_whole_shard and chunk_spec.shape in self._copied_shapes

    def _encode_to_bounds(self, picture: Picture, fill_value: Any) -> bytes | None:
        """Encode with exact padding and sentinels. Return None if a valid sample would become a sentinel."""
        samples = picture.pixels
        values = (cast_nodata(samples.dtype, value) for value in (self.nodata, fill_value or None))
        nodata, *others = list(dict.fromkeys(value for value in values if value is not None)) or [None]
        mask = _find_padding(samples, fill_value)
        for sentinel in others:  # a `Picture` has one NoData value, but its masked samples are exact too
            mask |= np.isclose(samples, float(sentinel), rtol=0, atol=self.max_error or 0)
        data = codec.encode(replace(picture, mask=mask, nodata=nodata), **self._target.to_keywords())
        is_ambiguous = any(
            ((codec.decode(data).pixels == value) != (samples == value)).any() for value in others
        )
        return None if is_ambiguous else data


def _wrap_decoded(samples: Array, chunk_spec: Any) -> NDBuffer:
    chunk: NDBuffer = chunk_spec.prototype.nd_buffer.from_numpy_array(samples.view(_DecodedArray))
    return chunk


def _has_decoded_type(chunk: NDBuffer) -> bool:
    return isinstance(chunk.as_numpy_array(), _DecodedArray)


def _is_called_for_whole_shard() -> bool:
    """Return whether one of `WHOLE_SHARD_METHODS` is on the call stack, or awaits the current task."""
    callers = " ".join(frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    with suppress(RuntimeError):  # this thread has no running task
        callers += asyncio.format_call_graph()
    return any(name in callers for name in WHOLE_SHARD_METHODS)


def _find_padding(samples: Array, fill_value: Any) -> BoolArray:
    """Return the mask of the leading and trailing slices that equal `fill_value`, as unwritten ones do."""
    padding, is_data, box = np.ones(samples.shape, bool), samples != fill_value, []
    for axis in range(samples.ndim):
        indices = np.flatnonzero(np.moveaxis(is_data, axis, -1).any(tuple(range(samples.ndim - 1))))
        box.append(slice(indices[0], indices[-1] + 1) if len(indices) else slice(0))
    padding[tuple(box)] = False
    return padding
