import tracemalloc

import numpy as np
import pytest

from imgsvd import ImgsvdError
from imgsvd.codec import dct
from imgsvd.codec.dct import bitstream, synthesis
from imgsvd.image.metrics import compute_errors
from tests.codec import reference_methods


def encode_at_rmse(image, rmse):
    return dct.encode_to_rmse(image, rmse, lambda other: compute_errors(image, other).rmse)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_both_decoders_match(data, expected):
    assert np.array_equal(dct.decode_payload(data, expected.shape, expected.dtype), expected)
    reference = reference_methods.decode_patch(reference_methods.ReferenceReader(data), expected.shape)
    assert np.abs(reference.clip(0, 255) - expected).max() < 0.6


@pytest.fixture(params=["rgb", "gray", "similar frames", "unrelated frames", "pixel"])
def image(request, photo):
    return {
        "rgb": photo[np.newaxis, 50:120, 100:390],
        "gray": photo[np.newaxis, 50:150, 100:177, 1:2],
        "similar frames": np.array([photo[90:130, 150:200] * gain for gain in (1, 0.98, 0.96)], np.uint8),
        "unrelated frames": np.array([photo[90:130, left : left + 50] for left in (0, 150, 300)]),
        "pixel": photo[np.newaxis, :1, :1],
    }[request.param]


def test_reference_decoder_decodes_quality_payload(image):
    assert_both_decoders_match(*dct.encode_to_quality(image, 80))


def test_reference_decoder_decodes_rmse_payload(image):
    assert_both_decoders_match(*encode_at_rmse(image, 4))


@pytest.mark.parametrize("encode", [dct.encode_to_quality, encode_at_rmse])
def test_reference_decoder_handles_strips_chunks_and_transposition(photo, monkeypatch, encode):
    monkeypatch.setattr("imgsvd.codec.dct.model.STRIP_CELLS", 200)
    monkeypatch.setattr("imgsvd.codec.dct.model.MAX_STRIP_WIDTH", 100)
    monkeypatch.setattr("imgsvd.codec.entropy.run_length.SEGMENT_NONZEROS", 500)
    monkeypatch.setattr(reference_methods, "STRIP_CELLS", 200)
    image = photo[np.newaxis, 50:160, 100:240]
    data, decoded = encode(image, 4 if encode is encode_at_rmse else 85)
    assert bitstream.read_model(memoryview(data), image.shape).transposed
    assert compute_errors(image, decoded).rmse < 5
    assert_both_decoders_match(data, decoded)


@pytest.mark.parametrize("encode", [dct.encode_to_quality, encode_at_rmse])
def test_decode_payload_in_column_spans_leaves_no_seam(photo, monkeypatch, encode):
    data, decoded = encode(photo[np.newaxis, :99], 8 if encode is encode_at_rmse else 50)
    monkeypatch.setattr(synthesis, "MAX_STRIP_WIDTH", 64)
    assert compute_errors(dct.decode_payload(data, decoded.shape, decoded.dtype), decoded).rmse < 0.02


def test_encode_to_quality_bounds_memory_for_a_very_wide_image(rng, monkeypatch):
    monkeypatch.setenv("IMGSVD_THREADS", "1")
    line = rng.integers(0, 9, (1, 1, 1_000_000, 1), np.uint8)
    assert measure_peak_bytes(lambda: dct.encode_to_quality(line, 50)) < 160 * line.size


def test_decode_payload_bounds_memory_for_a_very_wide_untransposed_image(monkeypatch):
    line = np.zeros((1, 1, 1_000_000, 1), np.uint8)
    monkeypatch.setattr("imgsvd.codec.dct.model.MAX_STRIP_WIDTH", line.size)
    data, _ = dct.encode_to_quality(line, 50)
    assert measure_peak_bytes(lambda: dct.decode_payload(data, line.shape, line.dtype)) < 30 * line.size


def test_decode_payload_rejects_quality_payload_with_wrong_dtype_or_band_count(thumbnail):
    data, decoded = dct.encode_to_quality(thumbnail[np.newaxis], 80)
    with pytest.raises(ImgsvdError, match="damaged"):
        dct.decode_payload(data, decoded.shape, np.dtype("u2"))
    with pytest.raises(ImgsvdError, match="damaged"):
        dct.decode_payload(data, (*decoded.shape[:3], 2), decoded.dtype)


def test_estimate_payload_sizes_approximates_actual_sizes(photo):
    image, rmses = photo[np.newaxis], [3, 6]
    actual_sizes = [len(encode_at_rmse(image, rmse)[0]) for rmse in rmses]
    np.testing.assert_allclose(dct.estimate_payload_sizes(image, rmses), actual_sizes, rtol=0.35)
