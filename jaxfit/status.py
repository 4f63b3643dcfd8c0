"""How a curve's fit ended."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome of one curve's fit. Only ``CONVERGED`` counts as ``ok``."""

    CONVERGED = 0
    UNDETERMINED = 1
    OVERCLIPPED = 2
    MAX_ITERATIONS = 3
    STALLED = 4
    NONFINITE = 5
    TOO_FEW_POINTS = 6
    BAD_DATA = 7


class FitWarning(UserWarning):
    """Some curves of a call did not end as ``CONVERGED``."""
