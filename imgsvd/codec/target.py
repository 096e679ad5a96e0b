"""The encoder's targets: their validation, and the images that they apply to."""

import math
import sys
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from imgsvd.lowrank.color import ColorSpace, check_color_space
from imgsvd.lowrank.rules import ChannelRankRule, ImageRank, build_rank_rule
from imgsvd.utils.errors import ImgsvdError

type Effort = Literal["fast", "normal"]
type ErrorUnit = Literal["absolute", "range", "noise"]

_CHOICES = {"effort": ("fast", "normal"), "error_unit": ("absolute", "range", "noise")}
_RANK_TARGETS = "rank", "energy", "relative_error"
# For each field that is not a target, the targets that it applies to. No target counts as max_error=0.
_TARGETS_BY_OPTION = {
    "center": _RANK_TARGETS,
    "color_space": _RANK_TARGETS,
    "error_unit": ("max_error", "rmse"),
    "effort": ("max_error", "rmse", "psnr"),
    "chunks": ("max_error", "rmse", "psnr", "quality"),
}


@dataclass(frozen=True, kw_only=True)
class Target:
    """One target of `encode`, or `max_error` with `psnr` or `rmse`. An empty target is lossless.

    `unit_values` is the value of `error_unit` in sample units, for all channels or for each. The encoder
    measures it.
    """

    rank: ImageRank | None = None
    energy: float | None = None
    relative_error: float | None = None
    center: bool = False
    color_space: ColorSpace = "rgb"
    quality: float | None = None
    psnr: float | None = None
    rmse: float | None = None
    size: int | None = None
    max_error: float | None = None
    error_unit: ErrorUnit = "absolute"
    effort: Effort = "normal"
    chunks: tuple[int, ...] | None = None
    unit_values: tuple[float, ...] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_color_space(self.color_space)
        object.__setattr__(self, "center", bool(self.center))
        names = self.list_target_names()
        if len(names) > 1 and names not in (["psnr", "max_error"], ["rmse", "max_error"]):
            raise ImgsvdError(
                f"expected one target, got {' and '.join(names)}; only max_error goes with psnr or rmse"
            )
        self._validate_options(names)
        if self.uses_rank_method:
            rule = build_rank_rule(self.rank, self.energy, self.relative_error)
            rank = "auto" if rule.is_auto else rule.rank and int(rule.rank)
            normalized = rule.channel_ranks if isinstance(rule, ChannelRankRule) else rank
            object.__setattr__(self, "rank", normalized)
        for name in names:
            value = getattr(self, name)
            if name in _VALIDATORS and not _VALIDATORS[name][0](_to_float(value)):
                _, allowed, hint = _VALIDATORS[name]
                raise ImgsvdError(f"{name} must be {allowed}, got {value}; {hint}")
            if name != "rank":
                object.__setattr__(self, name, int(value) if name == "size" else _to_float(value))

    def _validate_options(self, target_names: list[str]) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise ImgsvdError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if self.chunks is not None:
            lengths = tuple(self.chunks) if np.iterable(self.chunks) else ()
            if not lengths or not all(_VALIDATORS["size"][0](_to_float(length)) for length in lengths):
                raise ImgsvdError(
                    f"chunks must be positive integers, such as (16, 256, 256), got {self.chunks}"
                )
            object.__setattr__(self, "chunks", tuple(map(int, lengths)))
        if self.unit_values is not None:
            object.__setattr__(self, "unit_values", tuple(map(float, self.unit_values)))
        for option in self.to_keywords().keys() & _TARGETS_BY_OPTION:
            allowed = _TARGETS_BY_OPTION[option]
            implied = [] if option == "error_unit" else ["max_error"]
            if not (names := target_names or implied) or not set(names) <= set(allowed):
                raise ImgsvdError(
                    f"{option} goes with {' or '.join(allowed)}, "
                    f"got {' and '.join(target_names) or 'no target'}; omit {option}"
                )

    def to_keywords(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as keyword arguments of `encode`."""
        values = ((field, getattr(self, field.name)) for field in fields(self) if field.compare)
        return {
            field.name: value
            for field, value in values
            if value is not None and (field.default is None or value != field.default)
        }

    def list_target_names(self) -> list[str]:
        """Return the names of the targets that are set, without options such as `effort`."""
        return [name for name in self.to_keywords() if name not in _TARGETS_BY_OPTION]

    @property
    def uses_rank_method(self) -> bool:
        return self.rank is not None or self.energy is not None or self.relative_error is not None

    @property
    def depends_on_axes(self) -> bool:
        """Whether the result depends on which axis holds the channels."""
        return self.uses_rank_method or self.error_unit == "noise"

    @property
    def is_lossless(self) -> bool:
        return self.max_error == 0 or self.rmse == 0 or self.psnr == math.inf or self.quality == 100

    def resolve_default(self, stream: Stream) -> Target:
        """Validate this target for `stream` and return it, or the lossless target if it is empty."""
        layout = stream.layout
        if self.quality is not None and not is_8_bit_gray_or_color(layout):
            raise ImgsvdError(
                f"quality is for 8-bit gray or color images, got {layout.dtype} with shape "
                f"{layout.shape} ({layout.axes}); use max_error, rmse or psnr instead"
            )
        return self if self.list_target_names() else replace(self, max_error=0)

    def compute_absolute_bounds(self) -> dict[str, tuple[float, ...]]:
        """Return `max_error` and `rmse`, if they are set, in sample units: for all channels or for each."""
        bounds = {name: value for name in ("max_error", "rmse") if (value := getattr(self, name)) is not None}
        units = self.unit_values or (1.0,)
        return {
            name: tuple(min(value * unit, sys.float_info.max) for unit in units)
            for name, value in bounds.items()
        }

    def to_absolute(self) -> Target:
        """Return this target in sample units, or unchanged if its unit differs between channels."""
        if self.unit_values is None or len(self.unit_values) > 1:
            return self
        bounds: dict[str, Any] = {name: value for name, (value,) in self.compute_absolute_bounds().items()}
        return replace(self, error_unit="absolute", unit_values=None, **bounds)

    def compute_max_rmse(self, peak: float) -> float:
        """Return the largest RMSE that meets the target, with a margin for a different summation order."""
        if self.psnr is not None:
            return peak * math.pow(10, -self.psnr / 20) * (1 - 1e-9)
        return math.inf if self.rmse is None else self.rmse * (1 - 1e-9)


def is_8_bit_gray_or_color(layout: Layout) -> bool:
    return layout.dtype == np.uint8 and layout.color_shape[3] in (1, 3)


def is_for_viewing(layout: Layout, metadata: Metadata) -> bool:
    """Return whether the image is an 8-bit gray or color still or animation, and not measurement data."""
    is_page_stack = layout.frames_shape[0] > 1 and metadata.durations is None
    has_leading_channels = "C" in layout.axes[:-1]
    is_data = is_page_stack or has_leading_channels or metadata.is_measurement
    return is_8_bit_gray_or_color(layout) and not is_data


def _to_float(value: object) -> float:
    """Return `value` as a float, or NaN if it is not a real number."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    return float(min(int(value), 2**1023) if isinstance(value, Integral) else value)


# For each target: its predicate, a description of the allowed values, and a hint.
_VALIDATORS: dict[str, tuple[Any, str, str]] = {
    "quality": (lambda x: 1 <= x <= 100, "a number from 1 to 100", "at 85 the loss is barely visible"),
    "psnr": (lambda x: x > 0, "a number of decibels above 0", "at 45 the loss is barely visible"),
    "rmse": (lambda x: 0 <= x < math.inf, "a finite number of at least 0", "0 is lossless"),
    "max_error": (lambda x: 0 <= x < math.inf, "a finite number of at least 0", "0 is lossless"),
    "size": (lambda x: x >= 1 and x % 1 == 0, "a whole number of bytes, at least 1", "40 kB is 40000"),
}
