"""A progress bar that costs nothing when it is off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(shown: bool, total: int) -> Iterator[Callable[[int], Any] | None]:
    """Gives a function to call with each number of curves done, or None."""
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=" curves", unit_scale=True) as bar:
        yield bar.update
