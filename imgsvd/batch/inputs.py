"""Input discovery: expand command-line paths to files, and name each one within the output directory."""

# Paths are strings here, because constructing a `Path` takes time proportional to its depth.
# ruff: noqa: PTH112, PTH116, PTH118, PTH122, PTH208

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from imgsvd.batch.paths import DirectoryResolver, get_natural_sort_key, is_link, normalize_name
from imgsvd.io.unsupported import describe_unsupported_directory


class BatchInput(NamedTuple):
    """An input path as the user passed it, its name within the output directory, and any read error."""

    file: str
    name: str
    error: str | None = None
    is_discovered: bool = False  # found in a directory rather than named by the user
    stack_files: tuple[str, ...] = ()  # with --stack, the files whose frames are concatenated


def find_inputs(
    inputs: Sequence[Path],
    extensions: Collection[str],
    excluded_directory: Path | None,
    ignored: list[str] | None = None,
) -> list[BatchInput]:
    """Return the files in `inputs`, in order and without duplicates.

    A directory expands to its files with one of `extensions`, except those in `excluded_directory`. Its
    other files and its hidden entries are appended to `ignored`.
    """
    excluded = None if excluded_directory is None else str(excluded_directory.resolve())
    resolver = DirectoryResolver()
    paths: dict[Path, Path] = {}
    for path in inputs:
        resolve = resolver if path.is_dir() else resolver.resolve_parent
        paths.setdefault(Path(resolve(str(path))), path)
    found: dict[str, BatchInput] = {}
    unused: list[str] = []
    for (resolved, path), name in zip(paths.items(), _choose_output_names(paths), strict=True):
        for key, source in _expand_input(path, resolved, name, extensions, excluded, unused):
            first = found.setdefault(key, source)
            found[key] = first._replace(is_discovered=first.is_discovered and source.is_discovered)
    if ignored is not None:
        unique = dict.fromkeys(unused)
        ignored += [path for path in unique if Path(resolver.resolve_parent(path)) not in paths]
    return list(found.values())


def merge_into_stack(inputs: Sequence[Path], found: Sequence[BatchInput]) -> BatchInput:
    """Merge the `found` files into one stack, named after its directory or else its first file."""
    if unreadable := next((source for source in found if source.error), None):
        return unreadable
    files = [source.file for source in found]
    files.sort(key=lambda file: [*map(get_natural_sort_key, Path(file).parts)])
    if len(inputs) == 1 and (directory := inputs[0]).is_dir():
        named_directory = directory.resolve() if directory.name in ("", "..") else directory
        return BatchInput(str(named_directory), named_directory.name, stack_files=tuple(files))
    return BatchInput(files[0], f"{Path(files[0]).name}.stack", stack_files=tuple(files))


def _choose_output_names(paths: dict[Path, Path]) -> list[Path]:
    """Return a unique output name for each input; `paths` maps resolved paths to paths as passed.

    A single directory gets an empty name. Other inputs get their base names or, if those collide, their paths
    below the common ancestor.
    """
    if len(paths) == 1 and next(iter(paths)).is_dir():
        return [Path()]
    base_names = [resolved.name if path.name in ("", "..") else path.name for resolved, path in paths.items()]
    if len(set(map(normalize_name, base_names))) == len(base_names):
        return list(map(Path, base_names))
    components = [(resolved.anchor.strip("/\\:"), *resolved.parts[1:]) for resolved in paths]
    prefix_length = len(os.path.commonprefix([parts[:-1] for parts in components]))  # noqa: RUF071 (of tuples)
    return [Path(*parts[prefix_length:]) for parts in components]


def _expand_input(
    path: Path,
    resolved: Path,
    name: Path,
    extensions: Collection[str],
    excluded: str | None,
    ignored: list[str],
) -> Iterator[tuple[str, BatchInput]]:
    """Yield (resolved path, input) for each file that `path` expands to. The path identifies duplicates."""
    if not path.is_dir():
        yield str(resolved), BatchInput(str(path), name.as_posix(), _find_file_error(str(path)))
        return
    is_empty = True
    for relative, error in _walk_directory(path, extensions, excluded, ignored):
        is_empty = False
        file, output_name = str(path / relative), (name / relative).as_posix()
        yield str(resolved / relative), BatchInput(file, output_name, error, is_discovered=True)
    if is_empty:
        kind = "images" if len(extensions) > 1 else f"{''.join(extensions)} files"
        remedy = "; pass another directory, or pass video files by name" * (len(extensions) > 1)
        error = describe_unsupported_directory(path) or f"found no {kind} in the directory{remedy}"
        yield str(resolved), BatchInput(str(path), name.as_posix(), error)


def _walk_directory(
    top: Path, extensions: Collection[str], excluded: str | None, ignored: list[str]
) -> Iterator[tuple[str, str | None]]:
    """Yield (relative path, error) for the non-hidden files under `top`, depth first.

    Links are followed unless they point to an ancestor of a link that was already followed (a cycle).
    """
    resolver = DirectoryResolver()
    root = os.path.join(top, "")
    pending: list[tuple[str, tuple[Path, ...]]] = [(root, ())]
    while pending:
        path, links = pending.pop()
        if not os.path.isdir(path):
            if os.path.splitext(path)[1].lower() in extensions:
                yield path.removeprefix(root), _find_file_error(path)
            else:
                ignored.append(path)
            continue
        if path != root:
            if is_link(path):
                links = (*links, Path(resolver.resolve_parent(path)))
                if any(link.is_relative_to(resolver(path)) for link in links):
                    continue
            if resolver(path) == excluded:
                continue
        try:
            names = sorted(os.listdir(path), key=get_natural_sort_key, reverse=True)
        except OSError as error:
            yield path.removeprefix(root), f"cannot list the directory: {error.strerror}"
            continue
        ignored += [os.path.join(path, name) for name in names if name.startswith(".")]
        pending += [(os.path.join(path, name), links) for name in names if not name.startswith(".")]


def _find_file_error(file: str) -> str | None:
    try:
        mode = os.stat(file).st_mode
    except OSError as error:
        return f"cannot read the file: {error.strerror}"
    return None if stat.S_ISREG(mode) else "the path is a pipe or device; pass - to read standard input"
