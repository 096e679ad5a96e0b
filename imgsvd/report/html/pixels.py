"""Packing of SVD factors and color tables for an HTML page. `templates/pixels.js` unpacks them."""

import base64
import zlib
from dataclasses import replace
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from imgsvd.image.display import compute_display_range, render_frame
from imgsvd.image.picture import Picture
from imgsvd.io.color import is_srgb_profile
from imgsvd.linalg.factors import SVD
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.report.labels import format_display_range
from imgsvd.report.text import format_number
from imgsvd.report.thumbnails import to_data_url, to_srgb
from imgsvd.utils.arrays import FloatArray, IntArray

# In display levels. Quantizing σ·u and σ·v with this step changes a pixel by at most 0.07 levels (RMS).
QUANTIZATION_STEP = 1 / 6
MAX_CODE = 2**30
# The square-root color scale of the residual saturates at this many display levels.
RESIDUAL_SATURATION = 128
# The levels at which an ICC profile is tabulated. They are denser near black, where tone curves are steep.
PROFILE_LEVELS = np.unique(np.rint(255 * np.linspace(0, 1, 33) ** 1.5)).astype(np.uint8)


class ChannelSelection(NamedTuple):
    """The channels that the page displays at one time: one band of a frame, or its three color bands."""

    frame: int
    bands: tuple[int, ...]


def pack_selection(
    decomposition: Decomposition, selection: ChannelSelection, ranks: IntArray, stride: int
) -> dict[str, object]:
    """Return the script data for `selection`, using every `stride`-th row and column of the image.

    `ranks` has the shape (slider positions, channels of the whole image).
    """
    picture = decomposition.source
    color = picture.color[selection.frame, ..., selection.bands[0] : selection.bands[-1] + 1]
    pixels = color if picture.alpha is None else np.dstack([color, picture.alpha[selection.frame]])
    selected = Picture(pixels, axes="YXC", has_alpha=picture.has_alpha)
    low, high = compute_display_range(selected)
    original = render_frame(replace(selected, pixels=pixels[::stride, ::stride]), reference=selected)
    scale = 255 / (high - low)
    indices = [selection.frame * picture.layout.color_shape[-1] + band for band in selection.bands]
    # Alpha is packed separately, because a canvas premultiplies it and so changes translucent colors.
    opaque = np.asarray(Image.fromarray(original).convert("RGB"))
    return {
        "original": to_data_url(bytes(imagecodecs.webp_encode(opaque, 20, lossless=True, method=1)), "webp"),
        "alpha": _pack_integers(original[..., -1].astype(np.int64)) if picture.has_alpha else None,
        "low": low,
        "scale": scale,
        "channels": [
            _pack_channel(decomposition.factors[i], decomposition.means[i], ranks[:, i], stride, scale)
            for i in indices
        ],
        "range": "" if picture.dtype == np.uint8 else f"Shown {format_display_range(low, high)}",
        "ticks": [
            format_number(RESIDUAL_SATURATION / 4 / scale),
            f"≥ {format_number(RESIDUAL_SATURATION / scale)}",
        ],
    }


def _pack_channel(
    svd: SVD, means: FloatArray, ranks: IntArray, stride: int, scale: float
) -> dict[str, object]:
    """Pack each term of `svd` as integers (u, then v) and a weight. Larger terms get a finer step."""
    rank = ranks.max()
    values = svd.s[:rank]
    gains = np.clip(values * scale / QUANTIZATION_STEP, 1, MAX_CODE)
    vectors = np.hstack([svd.u[::stride, :rank].T, svd.vt[:rank, ::stride]])
    return {
        "vectors": _pack_integers(np.rint(vectors * gains[:, np.newaxis]).astype(np.int64)),
        "weights": (values / gains**2).tolist(),
        "means": means[::stride].tolist(),
        "ranks": ranks.tolist(),
    }


def build_profile_table(profile: bytes | None) -> dict[str, object] | None:
    """Return the 3-D lookup table from the ICC `profile` to sRGB, or None if no conversion is needed."""
    if not profile or is_srgb_profile(profile):
        return None
    grid = np.stack(np.meshgrid(*[PROFILE_LEVELS] * 3, indexing="ij"), axis=-1).reshape(1, -1, 3)
    colors = np.asarray(to_srgb(Image.fromarray(grid), profile), np.int64)
    return {"levels": PROFILE_LEVELS.tolist(), "colors": _pack_integers(colors)}


def _pack_integers(codes: IntArray) -> str:
    """Encode int64 `codes` by zigzag coding, splitting into four byte planes, deflate and Base64."""
    zigzag = ((codes << 1) ^ (codes >> 63)).astype("<u4")
    return base64.b64encode(zlib.compress(zigzag.reshape(-1, 1).view(np.uint8).T.tobytes())).decode()
