"""The package's exception and warning classes, and the error for a missing optional dependency."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RECOVER_OPTION = "decompress --recover (imgsvd.open with recover=True in Python)"


class ImgsvdError(Exception):
    """Invalid input or an unreachable target. The message is one line: the cause, then the remedy."""


class ImgsvdWarning(UserWarning):
    """A notable event that does not prevent a result, such as fewer frames than a header declares."""


def warn(message: str) -> None:
    """Issue an `ImgsvdWarning`, attributed to the first caller outside this package."""
    warnings.warn(message, ImgsvdWarning, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))


@contextmanager
def require_extra(extra: str, needed_for: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to an `ImgsvdError` that says how to install `extra`."""
    try:
        yield
    except ImportError as error:
        raise ImgsvdError(
            f'{needed_for} need the {extra} extra; in a clone of imgsvd run: pip install ".[{extra}]"'
        ) from error
