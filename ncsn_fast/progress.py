"""Progress bars. `progress=None` shows them on terminals only."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

IMAGES_FORMAT = "{l_bar}{bar}| {n:.0f}/{total} [{elapsed}<{remaining}, {rate_noinv_fmt}]"
SETUP_DELAY = 0.5  # seconds before a set-up bar appears, so that a warm start shows none


_shows_setup = ContextVar[bool | None]("shows_setup", default=None)


def progress_bar(progress: bool | None, **options: Any) -> "tqdm[Any]":
    return tqdm(disable=None if progress is None else not progress, **options)


def images_bar(progress: bool | None, count: int) -> "tqdm[Any]":
    return progress_bar(progress, total=count, unit=" images", bar_format=IMAGES_FORMAT)


def advance(bar: "tqdm[Any]", amount: float) -> None:
    """Advance the bar by `amount`, but not past its total.

    A sum of fractions may round to more than the total, at which tqdm would drop the bar.
    """
    bar.update(min(amount, (bar.total or 0) - bar.n))


def setup_bar[Item](title: str, items: Iterable[Item], total: int | None = None) -> Iterable[Item]:
    """Iterate with a bar for work that is done once, such as compiling."""
    return progress_bar(
        _shows_setup.get(), iterable=items, total=total, desc=title, leave=False, delay=SETUP_DELAY
    )


@contextmanager
def showing_setup(progress: bool | None) -> Iterator[None]:
    """Apply a caller's `progress` option to the set-up bars inside this block."""
    token = _shows_setup.set(progress)
    try:
        yield
    finally:
        _shows_setup.reset(token)
