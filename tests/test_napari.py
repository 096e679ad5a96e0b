import numpy as np
import pytest
from npe2 import PluginManager
from npe2.io_utils import read

import imgsvd
from imgsvd.api.lazy import LazyPicture


@pytest.fixture
def open_layer(tmp_path):
    """A function that writes an image, and returns the data and options of the layer that npe2 reads."""
    PluginManager.instance().discover()

    def write_and_read(array, file_count=1, **options):
        imgsvd.write(path := tmp_path / "a.isvd", array, **options)
        ((data, layer_options, layer_type),) = read([str(path)] * file_count, stack=file_count > 1)
        assert layer_type == "image"
        return data, layer_options

    return write_and_read


def test_hyperstack_is_lazy_with_scale_and_channel_names(open_layer, rng, monkeypatch):
    array, keys, read_samples = rng.integers(0, 99, (4, 2, 3, 6, 7), "u2"), [], LazyPicture.__getitem__
    monkeypatch.setattr(
        LazyPicture, "__getitem__", lambda self, key: keys.append(key) or read_samples(self, key)
    )
    spacing = {"T": (2, "frames"), "Y": (0.5, "um"), "X": (0.25, "um")}
    data, options = open_layer(array, axes="TCZYX", spacing=spacing, channel_names=["GFP", "DAPI"])
    assert not keys
    assert (options["name"], options["channel_axis"], options["rgb"]) == (["GFP", "DAPI"], 2, False)
    assert options["axis_labels"] == tuple("TZYX")
    assert (options["scale"], options["units"]) == ((2, 1, 0.5, 0.25), ("pixel", "pixel", "um", "um"))
    np.testing.assert_array_equal(data[3, 2, 1], array[3, 1, 2])
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("shape", "axes", "expected_shape", "is_rgb"),
    [
        ((3, 6, 7), "CYX", (6, 7, 3), True),
        ((6, 7, 20), "YXC", (20, 6, 7), False),
        ((6, 7, 3), "XYZ", (3, 7, 6), False),
    ],
)
def test_image_plane_is_last(open_layer, shape, axes, expected_shape, is_rgb):
    data, options = open_layer(np.zeros(shape, "u1"), axes=axes)
    assert (data.shape, options["rgb"], len(options["scale"])) == (expected_shape, is_rgb, 3 - is_rgb)
    assert "channel_axis" not in options


def test_missing_samples_are_nan(open_layer):
    data, _ = open_layer(np.ma.masked_equal([[1, -9999], [2, 3]], 3), nodata=-9999)
    np.testing.assert_array_equal(data.compute(), [[1, np.nan], [2, np.nan]])


def test_several_files_open_as_one_stack(open_layer):
    data, options = open_layer(np.zeros((6, 7), "u1"), file_count=2)
    assert (data.shape, options["axis_labels"]) == ((2, 6, 7), ("file", "Y", "X"))
