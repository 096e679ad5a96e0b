"""The "patch" method: an SVD across channels, bands or frames, followed by a lapped DCT.

`model` defines the contents of a payload, `bitstream` serializes it, and `synthesis` reconstructs the
samples. `search` encodes to an RMSE or a size, using `klt`, `analysis` and `quantization`. `perceptual`
encodes to a quality, in the color space of `xyb`.
"""

import math
from typing import Any

import numpy as np

from imgsvd.codec.constants import CELL_SIDE
from imgsvd.codec.dct import bitstream, synthesis
from imgsvd.codec.dct.inpainting import inpaint_hidden_samples as inpaint_hidden_samples
from imgsvd.codec.dct.model import get_grid_shape
from imgsvd.codec.dct.perceptual import encode_to_quality as encode_to_quality
from imgsvd.codec.dct.search import encode_to_rmse as encode_to_rmse
from imgsvd.codec.dct.search import encode_to_size as encode_to_size
from imgsvd.codec.dct.search import estimate_payload_sizes as estimate_payload_sizes
from imgsvd.utils.arrays import Array


def decode_payload(data: bytes | memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the samples of `shape` (F, H, W, C) and `dtype` from the version 1 or 2 payload `data`."""
    with np.errstate(all="ignore"):  # corrupt values may overflow, which only yields wrong samples
        return synthesis.synthesize_samples(bitstream.read_model(memoryview(data), shape), shape, dtype)


def count_padded_samples(shape: tuple[int, ...]) -> int:
    """Return the sample count of `shape` (F, H, W, C) padded to whole cells, which bounds decoding work."""
    frames, height, width, bands = shape
    return frames * bands * math.prod(get_grid_shape(height, width)) * CELL_SIDE**2
