import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, Picture, io

ATTRS = {"sample": "µ-\x1b[31m\n", "gain": 1.5, "tags": [1, None, True], "stage": {"z": 2**70}}
PIXELS = np.arange(240, dtype="u1").reshape(4, 6, 10)


@pytest.mark.parametrize("fields", [{}, {"spacing": {"X": (1, "um")}}, {"ome": {}}])
@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_attrs_round_trip(tmp_path, name, fields):
    imgsvd.write(tmp_path / name, PIXELS, axes="TYX", attrs=ATTRS, **fields)
    assert imgsvd.read(tmp_path / name).attrs == ATTRS
    with imgsvd.open(tmp_path / name) as lazy:
        assert (lazy.attrs, lazy.dropped) == (ATTRS, ())


def test_picture_copies_attrs_as_plain_values():
    attrs = {"x": np.arange(2), "pair": (np.float32(0.5), np.True_), "list": []}
    picture = Picture(PIXELS[0], attrs=attrs)
    attrs["list"].append(1)
    assert repr(picture.attrs) == "{'x': [0, 1], 'pair': [0.5, True], 'list': []}"


@pytest.mark.parametrize("value", [b"a", {1: 2}, {1}, np.nan, [np.inf], 1j, np.datetime64(1, "ns"), object()])
def test_picture_rejects_attrs_that_json_would_change(value):
    with pytest.raises(ImgsvdError, match=r"attrs\['key'\] must be JSON"):
        Picture(PIXELS[0], attrs={"key": value})


def test_picture_rejects_large_or_cyclic_attrs():
    cyclic = {}
    cyclic["self"] = cyclic
    for attrs, message in ({"a": "a" * 2**24}, "at most 16 MiB"), (cyclic, "64 levels"), ([], "a dict"):
        with pytest.raises(ImgsvdError, match=message):
            Picture(PIXELS[0], attrs=attrs)


def test_formats_without_attrs_report_them_as_dropped():
    picture = Picture(PIXELS[0], attrs=ATTRS)
    assert io.list_dropped_metadata(picture, ".png", False) == ["attrs"]
    assert io.list_dropped_metadata(picture, ".tif", False) == []
    assert io.choose_default_extension(picture) == ".tif"
