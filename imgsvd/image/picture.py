"""`Picture`: an image in memory, with its axes, missing samples and metadata."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.image import display
from imgsvd.image.external import ExternalArray, is_external_array
from imgsvd.image.labels import infer_axes, is_data_array
from imgsvd.image.layout import Layout, is_alpha_implied
from imgsvd.image.metadata import Metadata
from imgsvd.image.samples import as_pixels, avoid_nodata, cast_samples, find_missing, merge_masks
from imgsvd.utils.arrays import COMPLETE_MATRIX_REMEDY, Array, BoolArray, get_mask
from imgsvd.utils.errors import ImgsvdError


class _InferredAxes(str):
    """Axes that follow from the shape, and are inferred again when `replace` changes the pixels."""


@dataclass(frozen=True, eq=False, repr=False)
class Picture(Metadata):
    """An image with its axes and metadata. `np.asarray(picture)` returns the pixels without copying.

    Parameters
    ----------
    pixels : array
        Integers or floats. Booleans become 0 and 255, and the masked elements of a masked array are missing.
    axes : str, optional
        A letter for each axis: Y and X (or h and w), and any of C, T, Z and F. By default YX or YXC.
    is_stack : bool, optional
        Without `axes`, makes the first axis the frame axis F.
    has_alpha : bool, optional
        Whether the last channel is straight alpha. By default only for uint8 with 2 or 4 channels and
        no `axes`.
    mask : array of bool, optional
        True where a sample is missing regardless of its value.
    nodata : number, optional
        The value that marks a missing sample. By default the `_FillValue` that `pixels` declares, if any.
    **metadata
        The fields of `Metadata`, such as `icc_profile`, `dpi`, `spacing`, `channel_names` and `attrs`.

    Examples
    --------
    >>> movie = imgsvd.Picture(np.zeros((10, 2, 32, 48), "u2"), axes="TCYX", spacing={"T": (0.5, "s")})
    >>> movie.frames.shape
    (10, 32, 48, 2)
    >>> imgsvd.Picture([[1, -9999]], nodata=-9999).missing
    array([[False,  True]])
    """

    pixels: Array
    _: KW_ONLY
    axes: str = None  # type: ignore[assignment]
    is_stack: bool = False
    has_alpha: bool = None  # type: ignore[assignment]
    mask: BoolArray | None = None

    def __post_init__(self) -> None:
        if self.axes is None and is_data_array(self.pixels) and not self.is_stack and self.pixels.ndim > 1:
            object.__setattr__(self, "axes", infer_axes(self.pixels))
        if is_external_array(self.pixels):
            array = ExternalArray(self.pixels)
            object.__setattr__(self, "pixels", array.load())
            object.__setattr__(self, "nodata", array.nodata if self.nodata is None else self.nodata)
        super().__post_init__()
        array_mask = get_mask(self.pixels)
        pixels = as_pixels(self.pixels if array_mask is None else np.ma.getdata(self.pixels))
        is_inferred = self.axes is None or isinstance(self.axes, _InferredAxes)
        axes = _get_default_axes(pixels.shape, self.is_stack) if is_inferred else self.axes
        layout = Layout(pixels.shape, pixels.dtype, axes, bool(self.has_alpha))
        if self.is_stack and not layout.frame_axes:
            raise ImgsvdError(f"is_stack needs a frame axis, got the axes {axes}; add T, Z or F")
        implies_alpha = is_inferred and is_alpha_implied(pixels.dtype, layout.get_length("C"))
        vars(self).update(  # bypasses the frozen `__setattr__`
            pixels=pixels,
            axes=axes if is_inferred else layout.axes,
            is_stack=bool(layout.frame_axes),
            has_alpha=implies_alpha if self.has_alpha is None else layout.has_alpha,
            mask=_combine_masks(self.mask, array_mask, pixels.shape),
        )
        self.check_durations(layout)

    @classmethod
    def from_pixels(cls, pixels: Array, layout: Layout, metadata: Metadata) -> Picture:
        """Wrap `pixels`, which have the shape of `layout` and may be a masked array."""
        axes = _InferredAxes() if layout.has_default_axes else layout.axes
        is_stack, fields = bool(layout.frame_axes), metadata.get_set_fields()
        return cls(pixels, axes=axes, is_stack=is_stack, has_alpha=layout.has_alpha, **fields)

    @classmethod
    def from_frames(cls, frames: Array, layout: Layout, metadata: Metadata) -> Picture:
        """Like `from_pixels`, for samples of the shape (F, H, W, C)."""
        return cls.from_pixels(layout.from_frames(frames), layout, metadata)

    def __repr__(self) -> str:
        return f"Picture(<{self.dtype} {self.shape}>, axes='{self.axes}', has_alpha={self.has_alpha})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.pixels, dtype=dtype, copy=copy)

    def _repr_png_(self) -> bytes:
        """Render the first frame for a notebook."""
        return display.render_preview_png(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pixels.dtype

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.dtype, self.axes, self.has_alpha)

    @property
    def metadata(self) -> Metadata:
        return Metadata(**self.get_set_fields())

    @property
    def frames(self) -> Array:
        """The pixels in the shape (F, H, W, C), with T and Z merged."""
        return self.layout.to_frames(self.pixels)

    @property
    def color(self) -> Array:
        """`frames` without alpha."""
        return self.frames[..., :-1] if self.has_alpha else self.frames

    @property
    def alpha(self) -> Array | None:
        """The alpha channel in the shape (F, H, W), if there is one."""
        return self.frames[..., -1] if self.has_alpha else None

    @property
    def missing(self) -> BoolArray | None:
        """A mask in the pixels' shape of NaN, infinite, NoData and masked samples; None if there are none."""
        return find_missing(self.pixels, self.nodata, self.mask)

    @property
    def missing_color(self) -> BoolArray | None:
        """`missing` in the shape of `color`."""
        mask = None if self.mask is None else self.layout.to_frames(self.mask)[..., : self.color.shape[-1]]
        return find_missing(self.color, self.nodata, mask)

    @property
    def evaluation_mask(self) -> BoolArray | None:
        """The samples of `color` that enter errors and ranges: the valid and visible ones. None means all.

        If no pixel is visible, all valid samples are included.
        """
        missing, alpha = self.missing_color, self.alpha
        valid = None if missing is None else ~missing
        if alpha is None or (visible := alpha > 0).all() or not visible.any():
            return valid
        visible = np.broadcast_to(visible[..., np.newaxis], self.color.shape)
        return visible if valid is None else visible & valid

    def check_complete(self) -> None:
        """Raise `ImgsvdError` if any sample is missing, for operations that need a complete matrix."""
        if (missing := self.missing_color) is not None:
            count = np.count_nonzero(missing)
            raise ImgsvdError(
                f"{count:,} samples are missing (NaN, infinite, NoData or masked); {COMPLETE_MATRIX_REMEDY}"
            )

    def with_color(self, color: Array) -> Picture:
        """Return a copy whose color samples are `color` (F, H, W, C), converted by `cast_samples`.

        Missing samples are unchanged, and no valid sample gets the NoData value.
        """
        original = self.color
        if (missing := self.missing_color) is not None:
            color = np.where(missing, 0, color)
        frames = avoid_nodata(cast_samples(color, self.dtype), self.nodata, original)
        if missing is not None:
            frames = np.where(missing, original, frames)
        if (alpha := self.alpha) is not None:
            frames = np.concatenate([frames, alpha[..., np.newaxis]], axis=-1)
        return replace(self, pixels=self.layout.from_frames(frames))


def _get_default_axes(shape: tuple[int, ...], is_stack: bool) -> str:
    """Return the default of the `axes` field: YX or YXC, preceded by F for a stack."""
    if len(shape) - is_stack not in (2, 3):
        shapes = "(F, H, W) or (F, H, W, C)" if is_stack else "(H, W) or (H, W, C)"
        remedies = {4: "; for frames use Picture(a, is_stack=True)", 5: "; name the axes, as in axes='TZCYX'"}
        raise ImgsvdError(f"pixels must have the shape {shapes}, got {shape}{remedies.get(len(shape), '')}")
    return _InferredAxes(("F" * is_stack + "YXC")[: len(shape)])


def _combine_masks(
    mask: BoolArray | None, array_mask: BoolArray | None, shape: tuple[int, ...]
) -> BoolArray | None:
    """Return the union of the `mask` keyword and the mask of a masked array, or None if both are empty."""
    if mask is not None and np.shape(mask) != shape:
        raise ImgsvdError(f"mask must have the pixels' shape {shape}, got {np.shape(mask)}")
    if mask is None or not np.any(mask):
        return array_mask
    return merge_masks(array_mask, np.asarray(mask, bool))
