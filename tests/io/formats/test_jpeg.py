import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, JpegImagePlugin

import imgsvd
from imgsvd import ImgsvdError, Picture
from imgsvd.api.conversion import as_picture
from imgsvd.io import to_bytes


def save_with_pillow(pixels, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True, "subsampling": 0}])
def test_read_matches_pillow(thumbnail, mode, options):
    file = save_with_pillow(thumbnail, mode, **options)
    assert np.array_equal(imgsvd.read(file), as_picture(Image.open(file)))


@pytest.mark.parametrize(
    ("tags", "is_adobe"),
    [
        ({0xA001: 0xFFFF, 0xA005: {1: "R03"}}, True),
        ({0xA001: 2}, True),
        ({0xA001: 1, 0xA005: {1: "R98"}}, False),
        ({0xA001: 0xFFFF}, False),
    ],
)
def test_read_assigns_adobe_rgb_profile_from_exif(thumbnail, tags, is_adobe):
    exif = Image.Exif()
    exif[0x8769] = tags
    file = save_with_pillow(thumbnail, exif=exif)
    profile = imgsvd.read(file).icc_profile
    assert profile == as_picture(Image.open(file)).icc_profile
    assert is_adobe == bool(profile and "Adobe RGB" in ImageCms.getProfileDescription(io.BytesIO(profile)))


@pytest.mark.parametrize(("tags", "dpi"), [({282: 300, 283: 150}, (300, 150)), ({271: "Maker"}, None)])
def test_read_takes_dpi_from_exif_only_when_present(thumbnail, tags, dpi):
    exif = Image.Exif()
    exif.update(tags)
    file = save_with_pillow(thumbnail, exif=exif)
    assert imgsvd.read(file).dpi == as_picture(Image.open(file)).dpi == dpi


def test_read_and_write_handle_multi_segment_icc_profile(thumbnail, rng):
    profile = rng.bytes(150_000)
    assert imgsvd.read(save_with_pillow(thumbnail, icc_profile=profile)).icc_profile == profile
    written = to_bytes(Picture(thumbnail, icc_profile=profile), ".jpg")
    assert Image.open(io.BytesIO(written)).info["icc_profile"] == profile


@pytest.mark.parametrize(("quality", "sampling"), [(60, 2), (90, 0)])
def test_write_uses_libjpeg_quality_scale_and_full_chroma_from_90(thumbnail, quality, sampling):
    image = Image.open(io.BytesIO(to_bytes(Picture(thumbnail), ".jpg", quality=quality)))
    assert image.quantization == Image.open(save_with_pillow(thumbnail, quality=quality)).quantization
    assert JpegImagePlugin.get_sampling(image) == sampling


def test_read_names_unsupported_feature(thumbnail):
    baseline = save_with_pillow(thumbnail).getvalue()
    variants = {
        "12-bit": imagecodecs.jpeg8_encode(np.zeros((8, 8), "u2"), bitspersample=12),
        "JPEG-LS": imagecodecs.jpegls_encode(np.zeros((8, 8), "u1")),
        "hierarchical": baseline.replace(b"\xff\xc0", b"\xff\xc5", 1),
        "height stated after": baseline.replace(b"\xff\xc0\0\x11\x08\0\x3c", b"\xff\xc0\0\x11\x08\0\0"),
    }
    for name, data in variants.items():
        with pytest.raises(ImgsvdError, match=f"not supported .*{name}"):
            imgsvd.read(io.BytesIO(data))
