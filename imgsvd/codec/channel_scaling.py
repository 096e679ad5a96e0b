"""The "scaled" method, for a different error bound in each channel.

Each channel is divided by a scale that is proportional to its bound, and the quotients are coded with one
bound. The payload is the scales and the chunk of the quotients.
"""

import math

import numpy as np

from imgsvd.codec.chunk_decoder import decode_scaled_payload, restore_scaled_samples
from imgsvd.codec.chunk_encoder import FLOAT_MARGIN, ChunkEncoder, EncodedChunk
from imgsvd.codec.target import Target
from imgsvd.image.metrics import compute_errors
from imgsvd.image.picture import Picture
from imgsvd.image.samples import avoid_nodata
from imgsvd.utils.arrays import Array


class ScaledChunkEncoder(ChunkEncoder):
    """Encodes a chunk to bounds whose unit is each channel's element of `target.unit_values`."""

    def __init__(self, picture: Picture, target: Target, tolerance: float) -> None:
        self._original = original = ChunkEncoder(picture, target.effort)
        self._units = np.array(target.unit_values)
        self._scales, self._bounds = self._units, np.full(len(self._units), math.inf)
        is_float = picture.pixels.dtype.kind == "f"
        if target.max_error:
            bounds = target.max_error * self._units
            self._bounds = bounds * (1 - FLOAT_MARGIN) if is_float else np.floor(bounds)
            # An integer is rounded after scaling, which removes an excess error of less than 0.5.
            self._scales = (self._bounds + (0 if is_float else 0.5)) / target.max_error
        self._bounds[self._units == 0] = 0
        quotients = self._divide_samples(original.color, self._scales)
        if original.missing is not None:
            quotients[original.missing] = np.nan
        super().__init__(Picture(quotients, is_stack=True, has_alpha=False), target.effort, tolerance)

    @property
    def valid_count(self) -> int:
        return self._original.valid_count

    def compute_rmse(self, decoded: Array) -> float:
        """Return the RMSE, in units of `target.unit_values`, of the samples for the quotients `decoded`."""
        original = self._original
        restored = restore_scaled_samples(decoded, self._scales, original.color.dtype)
        restored = avoid_nodata(restored, original.picture.nodata)  # clipping can only lower the error
        first, second = (self._divide_samples(samples, self._units) for samples in (original.color, restored))
        return compute_errors(first, second, original.valid).rmse

    def encode_to_bounds(self, max_error: float, rmse: float, is_exhaustive: bool) -> EncodedChunk:
        original = self._original
        if not original.is_measurable or not self._bounds.any():
            return original.encode_exactly()
        quotients = super().encode_to_bounds(max_error, rmse, is_exhaustive=False)
        payload = self._scales.astype("<f8").tobytes() + quotients.chunk.to_bytes()
        decoded = decode_scaled_payload(memoryview(payload), original.color.shape, original.color.dtype)
        encoded = original.wrap_payload("scaled", payload, decoded, self._bounds)
        method = "stack" if encoded.method == "scaled" else encoded.method
        return original.prefer_lossless(encoded._replace(method=method))

    @staticmethod
    def _divide_samples(samples: Array, divisors: Array) -> Array:
        """Return `samples` / `divisors` in float64, and 0 where the divisor is 0."""
        with np.errstate(over="ignore", invalid="ignore"):  # missing samples may have any value
            return np.asarray(samples / np.where(divisors > 0, divisors, math.inf))
