"""Formatting of names and numbers for display."""

import math
import unicodedata

from imgsvd.linalg.ranks import ENERGY_TOLERANCE

# Unicode categories of control codes, undecodable bytes (surrogates) and line breaks.
_ESCAPED_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
# Bidirectional formatting characters, and the two noncharacters that XML forbids.
_ESCAPED_CHARACTERS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\ufffe\uffff")

# A value below this fraction of the peak, or of σ₁, is float64 rounding error from the SVD.
ROUNDING_TOLERANCE = 1e-12
EXACT_PSNR = -20 * math.log10(ROUNDING_TOLERANCE)
ESTIMATE_PREFIX = "≈"


def escape_control_characters(name: str) -> str:
    """Return `name` on one line, escaping each character that would control a terminal or the text layout."""
    return "".join(
        ascii(character)[1:-1]
        if character in _ESCAPED_CHARACTERS or unicodedata.category(character) in _ESCAPED_CATEGORIES
        else character
        for character in name
    )


def truncate_middle(name: str, max_length: int) -> str:
    """Shorten `name` to `max_length` by eliding its middle, since names differ most at their ends."""
    if len(name) <= max_length:
        return name
    head_length = (max_length - 1) // 2
    return name[:head_length] + "…" + name[len(name) - (max_length - 1 - head_length) :]


def format_subscript(number: int) -> str:
    return str(number).translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: 1 file, 2 files, 1,000 files."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in decimal units with three significant digits: 512 B, 41.3 kB, 1.20 MB."""
    if byte_count < 1000:
        return f"{byte_count:.0f} B"
    rounded = float(f"{byte_count:.3g}")
    power = min(int(math.log10(rounded)) // 3, 4)
    return f"{rounded / 1000**power:#.3g}".rstrip(".") + f" {' kMGT'[power]}B"


def format_rounded_bytes(byte_count: float) -> str:
    """Format `byte_count` with at most two significant digits, for a tick or an estimate: 510 B, 1 MB."""
    rounded = float(f"{byte_count:.2g}")
    power = min(max(int(math.log10(rounded)) // 3, 0), 4)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def is_exact(psnr: float) -> bool:
    return psnr > EXACT_PSNR


def format_decibels(psnr: float, digits: int = 1, unit: str = " dB", *, has_residual: bool = False) -> str:
    """Format `psnr` as "31.2 dB", or as "exact" if the error is only floating-point rounding.

    `has_residual` states that the float approximation is inexact, even if its rounded pixels are not.
    """
    return "exact" if is_exact(psnr) and not has_residual else format_psnr(psnr, digits) + unit


def format_proportion(fraction: float) -> str:
    """Format `fraction` as a percentage that is 0 only if it is exactly 0: 45.1%, 0.52%, 0.0031%."""
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{100 * fraction:.2g}%"


def format_psnr(psnr: float, digits: int = 1) -> str:
    """Format `psnr` with `digits` decimal places and no unit."""
    return f"{psnr:.{digits}f}".replace("inf", "∞")


def format_percentage(fraction: float, min_digits: int = 1, *, has_residual: bool = False) -> str:
    """Format `fraction` with enough digits to show its distance from 1: 45.1%, 99.20%, 99.987%, 100%.

    It is rounded down, so that the displayed energy never selects a higher rank than the one it labels. With
    `has_residual` it is below 100%, even if the remainder is too small for `fraction` to represent.
    """
    fraction = min(fraction, 1 - ROUNDING_TOLERANCE * has_residual)
    remainder = 1 - fraction
    if remainder < ENERGY_TOLERANCE:
        return "100%"
    if (digits := max(min_digits, -math.floor(math.log10(remainder)) - 1)) > max(4, min_digits):
        return ">99.999%"
    return f"{math.floor((fraction + ENERGY_TOLERANCE) * 10 ** (digits + 2)) / 10**digits:.{digits}f}%"


def format_near_one(value: float, digits: int, *, is_one: bool) -> str:
    """Format `value` with `digits` decimal places. It is rounded to 1, the optimum, only if it `is_one`."""
    if not is_one and round(value, digits) == 1:
        value = 1 + (1 if value > 1 else -1) * 10**-digits
    return f"{value:.{digits}f}"


def format_ssim(ssim: float, psnr: float, *, is_estimate: bool) -> str:
    """Format `ssim`. The `psnr` of the same pixels detects errors that a sample or float64 would miss."""
    text = format_near_one(min(ssim, 1), 3 if is_estimate else 4, is_one=is_exact(psnr))
    return ESTIMATE_PREFIX * is_estimate + text


def format_number(value: float) -> str:
    """Format `value` with four or more significant digits, and no exponent between 0.001 and ten million."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
