import os

import pytest

import imgsvd


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("name", ["b.isvd", "b.tif"])
def test_write_inherits_time_and_permissions_of_input_path(tmp_path, thumbnail, name):
    imgsvd.write(source := tmp_path / "a.png", thumbnail)
    source.chmod(0o600)
    os.utime(source, (0, 10**9))
    imgsvd.write(tmp_path / name, source)
    status = (tmp_path / name).stat()
    assert (status.st_mtime, status.st_mode & 0o777) == (10**9, 0o600)


def test_read_and_write_reject_url(tmp_path, thumbnail, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(imgsvd.ImgsvdError, match="is a URL"):
        imgsvd.write("memory://bucket/a.isvd", thumbnail)
    with pytest.raises(imgsvd.ImgsvdError, match="is a URL"):
        imgsvd.read("memory://bucket/a.isvd")
