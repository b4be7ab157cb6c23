"""The one exception that users are meant to see, and helpers that word it."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class PipelineError(Exception):
    """Something the user can fix. The message says what is wrong, where, and how to go on."""


class Damaged(PipelineError):
    """A stored file is not as it was written."""


class Unwritable(PipelineError):
    """A folder cannot take what is to be written."""


class ReadOnly(Unwritable):
    """A folder may not be written."""


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look `name` up in a registry, or list the names that it holds."""
    if name not in options:
        raise PipelineError(f"Unknown {kind} {name!r}. Choose from: {', '.join(options)}.")
    return options[name]


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    listed = [str(item) for item in items]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the page of advice that often follows."""
    lines = (str(error).strip() or type(error).__name__).splitlines()
    return " ".join(line.strip() for line in lines[: 2 if lines[0].endswith(":") else 1])[:300]
