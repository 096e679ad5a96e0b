import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgsvd.report.text import (
    escape_control_characters,
    format_bytes,
    format_decibels,
    format_number,
    format_percentage,
    format_proportion,
    format_rounded_bytes,
    format_ssim,
    truncate_middle,
)


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.00 kB"),
        (41_349, "41.3 kB"),
        (999_499, "999 kB"),
        (999_500, "1.00 MB"),
    ],
)
def test_format_bytes_has_three_digits(count, text):
    assert format_bytes(count) == text


@pytest.mark.parametrize(
    ("fraction", "text"),
    [(0.451, "45.1%"), (0.992, "99.20%"), (0.99987, "99.987%"), (1 - 1e-9, ">99.999%"), (1, "100%")],
)
def test_format_percentage_does_not_round_up_to_100(fraction, text):
    assert format_percentage(fraction) == text


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (2.5, "2.5"), (12345.6, "12,346"), (1.5e-9, "1.5e-09")]
)
def test_format_number_keeps_four_digits(value, text):
    assert format_number(value) == text


def test_escape_control_characters_preserves_non_latin_scripts():
    assert escape_control_characters("a\x1b[31m\n\u202e猫 é\udcff") == "a\\x1b[31m\\n\\u202e猫 é\\udcff"


@given(st.text(), st.integers(1, 30))
def test_truncate_middle_keeps_both_ends(name, length):
    truncated = truncate_middle(name, length)
    assert len(truncated) == min(len(name), length)
    if truncated != name:
        head = (length - 1) // 2
        assert name.startswith(truncated[:head])
        assert name.endswith(truncated[head + 1 :])


@pytest.mark.parametrize(
    ("count", "text"), [(5, "5 B"), (514, "510 B"), (996, "1 kB"), (41_349, "41 kB"), (2e6, "2 MB")]
)
def test_format_rounded_bytes_has_two_digits(count, text):
    assert format_rounded_bytes(count) == text


@pytest.mark.parametrize(
    ("psnr", "text"), [(31.24, "31.2 dB"), (150, "150.0 dB"), (305, "exact"), (float("inf"), "exact")]
)
def test_format_decibels_reports_rounding_error_as_exact(psnr, text):
    assert format_decibels(psnr) == text


@given(st.floats(0, 0.99999))
def test_format_percentage_never_exceeds_fraction(fraction):
    assert fraction - 1e-3 <= float(format_percentage(fraction).strip(">%")) / 100 <= fraction + 2e-14


@pytest.mark.parametrize(
    ("ssim", "psnr", "is_estimate", "text"),
    [
        (0.98766, 40, False, "0.9877"),
        (0.99996, 70, False, "0.9999"),
        (1 + 1e-15, 200, False, "0.9999"),
        (1.0, 90, True, "≈0.999"),
        (1.0, float("inf"), False, "1.0000"),
    ],
)
def test_format_ssim_is_1_only_for_equal_pixels(ssim, psnr, is_estimate, text):
    assert format_ssim(ssim, psnr, is_estimate=is_estimate) == text


@pytest.mark.parametrize(("fraction", "text"), [(0.451, "45.1%"), (3.1e-5, "0.0031%"), (0, "0%")])
def test_format_proportion_is_0_only_for_0(fraction, text):
    assert format_proportion(fraction) == text
