"""One chunk: the serialization of its parts."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from imgsvd.codec.constants import CHUNK_PART_FLAGS, METHOD_MASK, METHODS, CodingMethod
from imgsvd.codec.fields import PayloadReader, decompress_zlib, encode_block, make_version_error, pack_flags
from imgsvd.utils.arrays import Array, BoolArray

type BytesLike = bytes | memoryview


@dataclass(frozen=True)
class Chunk:
    """The encoded parts of a chunk. `color` is the payload of `method`; without `alpha` it has all channels.

    `exact` holds samples that are restored exactly, whatever the payload decodes to: the missing ones, and
    those that `method` cannot bring within the error bound. `mask` is the encoded `Picture.mask`. `limits`
    holds the minimum and the maximum of the valid samples, to which the decoded payload is clipped.
    """

    method: CodingMethod
    color: BytesLike
    alpha: BytesLike | None = None
    exact: BytesLike | None = None
    mask: BytesLike | None = None
    limits: BytesLike | None = None

    def to_bytes(self) -> bytes:
        names = [name for name in CHUNK_PART_FLAGS if getattr(self, name) is not None]
        flags = METHODS.index(self.method) + sum(CHUNK_PART_FLAGS[name] for name in names)
        return b"".join([bytes([flags]), *(encode_block(getattr(self, name)) for name in names), self.color])

    @classmethod
    def from_bytes(cls, data: BytesLike) -> Chunk:
        reader = PayloadReader(data)
        (flags,) = reader.read_bytes(1)
        if flags & METHOD_MASK >= len(METHODS):
            raise make_version_error(f"a chunk with the method and flags byte {flags:#04x}")
        parts = {name: reader.read_block() for name, flag in CHUNK_PART_FLAGS.items() if flags & flag}
        return cls(METHODS[flags & METHOD_MASK], reader.unread, **parts)


def encode_limits(valid_samples: Array) -> bytes | None:
    """Encode the minimum and the maximum of `valid_samples`, unless they are those of the dtype."""
    if not valid_samples.size:
        return None
    dtype, limits = valid_samples.dtype, [valid_samples.min(), valid_samples.max()]
    if dtype.kind != "f" and limits == [np.iinfo(dtype).min, np.iinfo(dtype).max]:
        return None
    return np.array(limits, dtype.newbyteorder("<")).tobytes()


def clip_to_limits(samples: Array, limits: BytesLike | None) -> Array:
    """Return `samples` clipped to the result of `encode_limits`."""
    if limits is None:
        return samples
    low, high = PayloadReader(limits).read_array(samples.dtype.newbyteorder("<").str, 2)
    return np.asarray(np.clip(samples, low, high, order="C"))


def encode_mask(mask: BoolArray) -> bytes:
    """Encode `mask` (F, H, W, C) as the XOR of each row with the previous row."""
    changes = mask.copy()
    changes[:, 1:] ^= mask[:, :-1]
    return zlib.compress(pack_flags(changes.ravel()))


def encode_exact_samples(samples: Array, is_exact: BoolArray) -> bytes:
    """Encode the mask `is_exact` and the `samples` that it selects."""
    values = samples[is_exact].astype(samples.dtype.newbyteorder("<"))
    return encode_block(encode_mask(is_exact)) + zlib.compress(values.tobytes())


def decode_mask(data: BytesLike, shape: tuple[int, ...]) -> BoolArray:
    count = math.prod(shape)
    changes = PayloadReader(decompress_zlib(data, (count + 7) // 8)).read_flags(count).reshape(shape)
    return np.logical_xor.accumulate(changes, axis=1)


def restore_exact_samples(samples: Array, reader: PayloadReader) -> Array:
    is_exact = decode_mask(reader.read_block(), samples.shape)
    count = int(np.count_nonzero(is_exact))
    values = PayloadReader(decompress_zlib(reader.unread, count * samples.itemsize))
    samples = np.require(samples, requirements="W")
    samples[is_exact] = values.read_array(samples.dtype.newbyteorder("<").str, count)
    return samples
