"""How fast fits with no starts are, beside a ``curve_fit`` loop that is given good starts.

``python -m benchmarks.search [NAME ...]`` takes the formulas of up to five parameters, or those
whose names contain one of these words.
"""

import sys
import warnings

import numpy as np

import jaxfit
from benchmarks.formulas import PRACTICE
from benchmarks.timing import describe_machine, duration, figure, heading, in_turns, row

CURVES, LOOPED = 1000, 100
NEAR = 0.05  # a good start is this share of each parameter's range from the truth


def compare(formula):
    """The seconds for a curve, with jaxfit and with the loop."""
    y, truth = formula.simulate(CURVES)
    step = NEAR * np.minimum(np.ptp(truth, axis=0), abs(truth))
    starts = truth + step * np.random.default_rng(0).uniform(-1, 1, truth.shape)
    model = formula.function()
    (ours, _), (theirs, _) = in_turns(
        lambda: jaxfit.fit(model, formula.x, y),
        lambda: formula.scipy_loop(y[:LOOPED], starts[:LOOPED]),
        rounds=3,
    )
    return ours / CURVES, theirs / LOOPED


def main(words):
    describe_machine()
    heading(f"{CURVES:,} curves, warm", "Formula", "Points", "No starts", "curve_fit", "Ratio")
    ratios = []
    for name, formula in PRACTICE.items():
        if len(formula.truths) <= 5 and (not words or any(word in name for word in words)):
            ours, theirs = compare(formula)
            ratios.append(theirs / ours)
            row(name, np.shape(formula.x)[-1], duration(ours), duration(theirs), figure(ratios[-1]))
    print(f"\nMedian {figure(np.median(ratios))}, least {figure(min(ratios))}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    main(sys.argv[1:])
