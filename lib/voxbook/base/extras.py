"""Import errors that name the required package extra."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A feature needs libraries that the core install leaves out."""


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block into a `MissingExtraError` for the extra `name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this needs the {name} extra, since {error.name} is missing: pip install 'voxbook[{name}]'"
        raise MissingExtraError(message, name=error.name) from None
