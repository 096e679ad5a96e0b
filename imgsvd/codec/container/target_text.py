"""The text in which a header stores the requested target: an uppercase letter and a value for each field."""

import re
from typing import Any

from imgsvd.codec.constants import TARGET_LETTERS
from imgsvd.codec.fields import make_corruption_error
from imgsvd.codec.target import Target
from imgsvd.lowrank.color import ColorSpace
from imgsvd.utils.errors import ImgsvdError


def format_target(target: Target | None) -> str:
    values = target.to_keywords() | {"unit_values": target.unit_values} if target else {}
    names = [name for name in TARGET_LETTERS if values.get(name) is not None]
    return "".join(TARGET_LETTERS[name] + _format_value(values[name]) for name in names)


def parse_target(text: str, center: bool, color_space: ColorSpace) -> Target | None:
    by_letter = dict(re.findall("([A-Z])([^A-Z]+)", text))
    texts = {name: by_letter[letter] for name, letter in TARGET_LETTERS.items() if letter in by_letter}
    try:
        values: dict[str, Any] = {name: _parse_value(value) for name, value in texts.items()}
        return Target(center=center, color_space=color_space, **values) if values else None
    except ImgsvdError, ValueError, TypeError, OverflowError:
        raise make_corruption_error(f"the target {text[:40]!r} is not valid") from None


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return "".join(f"{_format_value(element)}," for element in value)
    return str(value).removesuffix(".0")


def _parse_value(text: str) -> object:
    if text.endswith(","):
        return tuple(map(_parse_value, text[:-1].split(",")))
    if text.isalpha() and text != "inf":
        return text
    return int(text) if text.isdecimal() else float(text)
