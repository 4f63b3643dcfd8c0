"""Finds where each of many rising functions reaches a height, with few evaluations of each."""

from collections.abc import Callable

import numpy as np

_ROUNDS = 40
_RETREATS = 3  # of the far side, after which it marks the reach of the arithmetic and no crossing


def find_crossings(
    evaluate: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    first: np.ndarray,
    farthest: np.ndarray,
    tol: float,
) -> np.ndarray:
    """The steps at which functions that are 0 at 0 reach 1, or infinity if ``farthest`` is short.

    ``evaluate(which, steps, inside)`` gives the heights of the functions numbered ``which``;
    ``inside`` is the longest step known to be below 1. It may overestimate, the less so the nearer
    those two are, and gives infinity where it fails. Secants are used while they make progress.
    """
    found = np.full(len(first), np.inf)
    which, step = np.arange(len(first)), np.minimum(first, farthest)
    inside, outside = np.zeros_like(step), np.full_like(step, np.inf)
    last, last_height, streak, retreats = np.zeros((4, len(step)))
    for number in range(_ROUNDS):
        height = evaluate(which, step, inside)
        below = height < 1
        retreats += below & (step >= outside)
        outside = np.where(below, np.where(step >= outside, np.inf, outside), step)
        inside = np.where(below, step, inside)
        streak = np.where(below == (last_height < 1), streak + 1, 1)
        with np.errstate(all="ignore"):
            secant = step + (1 - height) * (step - last) / (height - last_height)
            usable = (secant > inside) & (secant < outside)
            middle = np.where(inside > 0, np.sqrt(inside) * np.sqrt(outside), outside / 4**streak)
            slow = (abs(1 - height) > 0.5 * abs(1 - last_height)) & (number > 0)
            between = np.where(usable & ~slow, secant, middle)
            # A far side that keeps being approached may have been a fit that went astray.
            between = np.where(below & slow & (streak % 2 == 0), outside, between)
            growth = 3 * 2.0 ** np.maximum(streak - 3, 0)
            onward = np.where(slow & (streak > 2), np.maximum(secant, growth / 2 * step), secant)
            onward = np.minimum(np.where(usable, onward, np.inf), growth * step)
            close = (abs(height - 1) < tol) & (abs(secant - step) < 30 * tol * step)
        narrow = (outside - inside < tol * inside) | (number == _ROUNDS - 1)
        open_ended = (inside >= farthest[which]) | (retreats >= _RETREATS)
        found[which] = np.where(open_ended, np.inf, np.where(close, secant, outside))

        last, last_height = step, height
        step = np.where(np.isinf(outside), np.minimum(onward, farthest[which]), between)
        going = ~(close | narrow | open_ended)
        if not going.any():
            break
        which, step, inside, outside, last, last_height, streak, retreats = (
            array[going]
            for array in (which, step, inside, outside, last, last_height, streak, retreats)
        )
    return found
