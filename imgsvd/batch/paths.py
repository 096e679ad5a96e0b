"""Path resolution, file identity and natural sort order."""

# Paths are strings here, because constructing a `Path` takes time proportional to its depth.
# ruff: noqa: PTH114, PTH116, PTH118

import os
import re
import unicodedata
from collections.abc import Hashable
from pathlib import Path


class DirectoryResolver:
    """A caching `os.path.realpath` for directories: it inspects each one once, regardless of tree depth."""

    def __init__(self) -> None:
        self._cache: dict[str, str] = {}

    def __call__(self, directory: str) -> str:
        unresolved = []
        while directory not in self._cache:
            parent, name = os.path.split(directory)
            if name in ("", ".", "..") or is_link(directory):
                self._cache[directory] = os.path.realpath(directory)
            else:
                unresolved.append((directory, name))
                directory = parent
        resolved = self._cache[directory]
        for child, name in reversed(unresolved):
            resolved = self._cache[child] = os.path.join(resolved, name)
        return resolved

    def resolve_parent(self, file: str) -> str:
        """Return the absolute path of `file` with its directory resolved; a final link is not followed."""
        directory, name = os.path.split(file)
        return os.path.join(self(directory), name)


def is_link(path: str) -> bool:
    """Return whether `path` is a symbolic link or a Windows junction."""
    return os.path.islink(path) or os.path.isjunction(path)


def get_file_id(path: Path | str) -> Hashable | None:
    """Return an identifier that is equal for all links to the file at `path`, or None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not status.st_ino:  # WebDAV and some other network drives have no inode numbers
        return normalize_name(os.path.realpath(path))
    return status.st_dev, status.st_ino


def normalize_name(name: str) -> str:
    """Return `name` as compared by a file system that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key for `name` that orders frame2 before frame10."""
    tokens = re.split(r"([0-9]+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name
