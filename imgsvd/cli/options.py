"""Options and option types shared by several commands."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial, wraps
from itertools import chain
from pathlib import Path
from typing import Any, cast

import click

from imgsvd.image.layout import parse_axes
from imgsvd.linalg.ranks import RankRule
from imgsvd.lowrank.rules import ImageRank
from imgsvd.utils.atomic import check_local_path
from imgsvd.utils.errors import ImgsvdError

type Callback = Callable[..., None]
type OptionType = Callable[[object], object]

_BYTE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class LocalPath(click.Path):
    """A path that is neither empty, which is usually an unset shell variable, nor a URL."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail(f"the path must not be empty, got {value!r}; for the current directory pass .")
        try:
            check_local_path(value)
        except ImgsvdError as error:
            self.fail(f"{value}: {error}")
        return super().convert(value, param, ctx)


def make_option_type(metavar: str, parse: Callable[[str], object]) -> OptionType:
    """Return a Click type that calls `parse`, and converts its `ImgsvdError` to a usage error."""

    def convert_value(value: object) -> object:
        try:
            return parse(str(value))
        except ImgsvdError as error:
            raise click.BadParameter(str(error)) from error

    convert_value.__name__ = metavar
    return convert_value


def _parse_number(text: str) -> float:
    """Parse `text`. Return an `int` for an integral value, so that messages show it as it was typed."""
    try:
        number = float(text)
    except ValueError:
        raise ImgsvdError(f"expected a number, got {text!r}; for example 20 or 0.95") from None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _parse_rank(text: str) -> int:
    if not text.strip().removeprefix("-").isdecimal():
        raise ImgsvdError(f"rank must be an integer of at least 1, got {text!r}; for example 20")
    RankRule(rank=int(text))
    return int(text)


def _parse_fraction(name: str, text: str) -> float:
    fraction: Any = _parse_number(text)
    RankRule(**{name: fraction})
    return float(fraction)


def _parse_positive(text: str) -> float:
    if not 0 < (number := _parse_number(text)) < math.inf:
        raise ImgsvdError(f"expected a finite number above 0, got {text}")
    return float(number)


def _parse_count(text: str) -> int:
    if not (number := _parse_positive(text.replace(",", ""))).is_integer():
        raise ImgsvdError(f"expected an integer, got {text}; for example 4000000000 or 4e9")
    return int(number)


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmg]i?|)b?", text.strip().lower())
    size = int(Decimal(match[1]) * _BYTE_UNITS[match[2]]) if match else 0
    if size < 1:
        raise ImgsvdError(f"expected a size of at least one byte, got {text!r}; for example 40kB or 1.5MB")
    return size


def _parse_nodata(text: str) -> float:
    """Parse `text`, preserving integers: a float cannot represent the extremes of a 64-bit integer type."""
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,20}", text) else _parse_number(text)


def _parse_target(name: str, text: str) -> float:
    """Parse `text`, and validate it as the `Target` field `name`."""
    from imgsvd.codec.target import Target

    value: Any = _parse_number(text)
    Target(**{name: value})
    return cast(float, value)


def format_as_option_error(error: ImgsvdError) -> str:
    """Return the message of a `Target` error with its keywords rewritten as command-line options."""
    targets = "rank|energy|relative_error|quality|psnr|rmse|size|max_error"
    keywords = rf"\b({targets}|center|color_space|error_unit|effort|chunks)\b"
    return re.sub(keywords, lambda word: "--" + word[0].replace("_", "-"), str(error))


def make_list_type(item_type: OptionType) -> OptionType:
    """Return a Click type for a comma-separated list of `item_type` values."""
    metavar = f"{item_type.__name__}[,{item_type.__name__}...]"
    return make_option_type(metavar, lambda text: list(map(item_type, text.split(","))))


def make_list_option(*names: str, item_type: OptionType, help: str) -> Callable[[Callback], Callback]:
    """Return a repeatable option, each value of which is a comma-separated list of `item_type` values."""
    return click.option(*names, type=make_list_type(item_type), multiple=True, help=help)


RANK = make_option_type("R", _parse_rank)
RANK_OR_AUTO = make_option_type("R", lambda text: "auto" if text.strip() == "auto" else _parse_rank(text))
ENERGY = make_option_type("E", partial(_parse_fraction, "energy"))
RELATIVE_ERROR = make_option_type("X", partial(_parse_fraction, "relative_error"))
POSITIVE = make_option_type("X", _parse_positive)
COUNT = make_option_type("N", _parse_count)
AXES = make_option_type("AXES", parse_axes)
NODATA = make_option_type("X", _parse_nodata)
QUALITY = make_option_type("Q", partial(_parse_target, "quality"))
PSNR = make_option_type("DB", partial(_parse_target, "psnr"))
RMSE = make_option_type("X", partial(_parse_target, "rmse"))
MAX_ERROR = make_option_type("X", partial(_parse_target, "max_error"))
SIZE = make_option_type("BYTES", _parse_size)
PATH = LocalPath(path_type=Path)


@dataclass(frozen=True)
class RankOptions:
    """--center, and the unique values of at most one of --rank, --energy and --relative-error."""

    ranks: tuple[ImageRank, ...] | None = None
    energies: tuple[float, ...] | None = None
    relative_errors: tuple[float, ...] | None = None
    center: bool = False


def check_exclusive_options(**values: object) -> None:
    """Raise a usage error if two of the options in `values` are set."""
    names = [f"--{name.replace('_', '-')}" for name, value in values.items() if value not in (None, ())]
    if len(names) > 1:
        raise click.UsageError(f"pass {names[0]} or {names[1]}, not both")


def add_rank_options(command: Callback) -> Callback:
    """Add the options that select ranks, and --center, which `command` receives as `ranks: RankOptions`."""
    rank_help = "Keep at most R singular values of each channel; auto keeps those above the noise."
    energy_help = "Keep this fraction of the squared singular values, in (0, 1]."
    error_help = "Keep the lowest rank whose relative Frobenius error is at most X, in [0, 1)."

    @make_list_option("-r", "--rank", item_type=RANK_OR_AUTO, help=rank_help)
    @make_list_option("-e", "--energy", item_type=ENERGY, help=energy_help)
    @make_list_option("--relative-error", item_type=RELATIVE_ERROR, help=error_help)
    @click.option("--center", is_flag=True, help="Subtract the column means first.")
    @wraps(command)
    def invoke_command(*, center: bool, **options: Any) -> None:
        lists = {name: options.pop(name) for name in ("rank", "energy", "relative_error")}
        check_exclusive_options(**lists)
        ranks, energies, errors = (tuple(dict.fromkeys(chain(*parts))) or None for parts in lists.values())
        command(ranks=RankOptions(ranks, energies, errors, center), **options)

    return invoke_command


def make_out_option(description: str, *, required: bool = False) -> Callable[[Callback], Callback]:
    """Return the -o option, which the command receives as `out: str | None` for `Destination`."""
    return click.option("-o", "--out", metavar="OUT", type=LocalPath(), required=required, help=description)
