import copy
import io

import numpy as np
import pytest
from PIL import Image, ImageOps, ImageSequence

import imgsvd
import imgsvd.pillow
from imgsvd import ImgsvdError, Picture


def save_and_open(image, **options):
    file = io.BytesIO()
    image.save(file, "ISVD", **options)
    return Image.open(file)


def test_save_applies_target_and_open_decodes(photo, tmp_path):
    path = tmp_path / "cat.isvd"
    Image.fromarray(photo).save(path, psnr=33)
    assert path.read_bytes() == imgsvd.encode(photo, psnr=33)
    with Image.open(path) as image:
        assert (image.format, image.mode, image.size) == ("ISVD", "RGB", (451, 300))
        assert np.array_equal(image, imgsvd.read(path).pixels)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "I;16", "I", "F"])
def test_save_without_target_is_lossless_in_every_mode(photo, mode):
    image = Image.fromarray(photo[:30, :40]).convert("L" if mode == "I;16" else mode).convert(mode)
    opened = save_and_open(image)
    assert (opened.mode, opened.tobytes()) == (mode, image.tobytes())


def test_opened_image_can_be_edited_and_saved(photo):
    opened = save_and_open(Image.fromarray(photo[:30, :40, 0]))
    opened.putpixel((0, 0), 7)
    assert save_and_open(opened).getpixel((0, 0)) == 7


def test_save_preserves_icc_profile_and_dpi(photo):
    opened = save_and_open(Image.fromarray(photo[:30, :40]), rank=3, icc_profile=b"profile", dpi=(300, 200))
    reopened = save_and_open(opened)
    assert (reopened.info["icc_profile"], reopened.info["dpi"]) == (b"profile", (300, 200))


def test_save_all_preserves_frame_order_and_durations(photo):
    first, *rest = frames = [Image.fromarray(photo[k : k + 20, :30]) for k in (0, 50, 100)]
    opened = save_and_open(first, save_all=True, append_images=rest, duration=[10, 20, 30], loop=4)
    for image in opened, save_and_open(opened, save_all=True):
        actual = [(frame.tobytes(), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
        assert actual == [
            (frame.tobytes(), duration) for frame, duration in zip(frames, (10, 20, 30), strict=True)
        ]
        assert (image.n_frames, image.info["loop"]) == (3, 4)
    assert save_and_open(opened).tobytes() == frames[-1].tobytes()


def test_open_raises_os_error_for_unsupported_or_corrupt_file(photo):
    bands = imgsvd.encode(Picture(np.zeros((4, 4, 7), np.uint8)), rank=1)
    for data, message in (bands, "use imgsvd.read"), (imgsvd.encode(photo, rank=2)[:-9], "damaged"):
        with pytest.raises(OSError, match=message) as caught:
            Image.open(io.BytesIO(data)).load()
        assert isinstance(caught.value, ImgsvdError)


@pytest.mark.parametrize("target", [{"quality": 60}, {"max_error": 3}, {"max_error": 9, "psnr": 35}])
def test_save_accepts_encode_targets(thumbnail, target):
    Image.fromarray(thumbnail).save(file := io.BytesIO(), "ISVD", **target)
    assert file.getvalue() == imgsvd.encode(thumbnail, **target)


@pytest.mark.parametrize("save_all", [False, True])
def test_save_rejects_unknown_option(thumbnail, tmp_path, save_all):
    with pytest.raises(OSError, match="option psrn; pass one of"):
        Image.fromarray(thumbnail).save(tmp_path / "a.isvd", psrn=40, save_all=save_all)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("count", "save_all"), [(1, False), (1, True), (3, False), (3, True)])
def test_save_preserves_bit_depth_and_cicp(tmp_path, rng, count, save_all):
    frames = rng.integers(0, 65536, (count, 5, 6, 3), np.uint16)
    imgsvd.write(source := tmp_path / "a.png", Picture(frames, is_stack=True, cicp=(9, 16, 0, 1)))
    with Image.open(source) as image:
        image.seek(count - 1)
        image.save(path := tmp_path / "a.isvd", save_all=save_all)
    picture = imgsvd.read(path)
    assert np.array_equal(picture.frames, frames if save_all else frames[-1:])
    assert picture.cicp == (9, 16, 0, 1)


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("play_count", [0, 1, 3])
def test_save_all_preserves_gif_play_count(tmp_path, play_count, is_edited):
    frames = Picture(np.uint8([[[1, 2]], [[3, 4]]]), is_stack=True, durations=(20, 30), loop=play_count)
    imgsvd.write(source := tmp_path / "a.gif", frames)
    with Image.open(source) as image:
        if is_edited:
            image.putpixel((0, 0), 9)
        image.save(path := tmp_path / "a.isvd", save_all=True)
    picture = imgsvd.read(path)
    assert (picture.loop, picture.durations) == (play_count, (20, 30))
    assert picture.pixels.ravel().tolist() == [9 if is_edited else 1, 2, 3, 4]


def test_save_stores_exif_only_on_request(thumbnail):
    exif, image = Image.Exif(), Image.fromarray(thumbnail)
    exif[271] = "Maker"
    image.info["exif"] = exif.tobytes()
    assert not save_and_open(image).getexif()
    assert (
        save_and_open(image, keep_exif=True).getexif()[271] == save_and_open(image, exif=exif).getexif()[271]
    )


def test_deepcopy_preserves_all_frames(thumbnail):
    opened = Image.open(
        io.BytesIO(imgsvd.encode(Picture(np.stack([thumbnail, ~thumbnail]), is_stack=True), rmse=0))
    )
    duplicate = copy.deepcopy(opened)
    assert np.array_equal(duplicate, thumbnail)
    duplicate.seek(1)
    assert (np.array_equal(duplicate, ~thumbnail), opened.tell()) == (True, 0)
    with pytest.raises(EOFError):
        duplicate.seek(2)


@pytest.mark.parametrize("play_count", [0, 1, 3])
@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_save_to_other_format_preserves_play_count(tmp_path, rng, name, play_count):
    animation = Picture(
        rng.integers(0, 256, (2, 4, 5), np.uint8), is_stack=True, durations=(50, 50), loop=play_count
    )
    Image.open(io.BytesIO(imgsvd.encode(animation, max_error=0))).save(tmp_path / name, save_all=True)
    assert imgsvd.read(tmp_path / name).loop == play_count


@pytest.mark.parametrize("source_orientation", [1, 6])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_save_displays_exif_orientation_like_png(thumbnail, orientation, source_orientation):
    exif = Image.Exif()
    exif[274] = source_orientation
    Image.fromarray(thumbnail[:5, :7]).save(source := io.BytesIO(), "PNG", exif=exif)
    exif[274] = orientation
    image = Image.open(source)
    image.save(reference := io.BytesIO(), "PNG", exif=exif)
    actual = ImageOps.exif_transpose(save_and_open(image, exif=exif))
    assert np.array_equal(actual, ImageOps.exif_transpose(Image.open(reference)))


def test_seek_restores_size_and_mode_of_edited_image(thumbnail):
    opened = Image.open(
        io.BytesIO(imgsvd.encode(Picture(np.stack([thumbnail, ~thumbnail]), is_stack=True), rmse=0))
    )
    opened.thumbnail((8, 8))
    opened.putalpha(9)
    opened.seek(1)
    assert (opened.size, opened.mode) == ((91, 60), "RGB")
    assert np.array_equal(opened, ~thumbnail)
