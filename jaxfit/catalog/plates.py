"""Normalising to each plate's controls and blanks: y becomes (y − blank) / (control − blank).

The means come from one pass over the whole table before any batch is read, so they depend neither
on the order of the rows nor on how the table is cut.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from jaxfit.catalog.batches import CurveBatch
from jaxfit.catalog.database import Database
from jaxfit.catalog.query import PointQuery
from jaxfit.catalog.selection import Selection
from jaxfit.noise import LIMITS

_ROUNDING = 1e-12  # a control this near its blank, relative to their size, equals it
_OFF_CONTROL_P = 0.01


@dataclass(frozen=True)
class Plates:
    """The controls and blanks of each plate that has points to fit."""

    table: pa.Table
    """The plates' own columns, then `n_control`, `n_blank`, `control`, `blank` and `z_prime`."""
    ids: np.ndarray
    """What `PointQuery` calls each plate, in rising order."""
    blank: np.ndarray
    """In that order, the mean of the blanks, or 0 if none were asked for."""
    window: np.ndarray
    """Likewise control − blank, or NaN where there is none to divide by."""
    by_row: bool
    """Whether each row of a wide table has its own controls, and so stands for a plate."""

    @classmethod
    def measure(cls, database: Database, points: PointQuery, selection: Selection) -> "Plates":
        within = "".join(f"any_value(within{i}), " for i in range(len(selection.normalize_within)))
        kinds = "control", "blank"
        summaries = (
            f"{f}(y) FILTER ({k})" for k in kinds for f in ("count", "favg", "stddev_samp")
        )
        found = database.connection.sql(f"""
            SELECT {within} plate, {", ".join(summaries)} FROM ({points.references()})
            GROUP BY plate HAVING bool_or(fitted) ORDER BY min(position)""").to_arrow_table()
        ids, n_control, control, control_sd, n_blank, blank, blank_sd = (
            column.to_numpy() for column in found.columns[-7:]
        )
        for kind, counts in zip(kinds, (n_control, n_blank), strict=True):
            if kind in selection.references and len(ids) and not counts.any():
                raise ValueError(
                    f"No plate that is fitted has a row with a y for which {kind} is true."
                )
        offset = blank if "blank" in selection.references else np.zeros(len(ids))
        window = control - offset
        window[~(abs(window) > _ROUNDING * abs(control))] = np.nan
        columns = dict(zip(selection.normalize_within, found.columns, strict=False))
        columns |= {"n_control": n_control, "n_blank": n_blank, "control": control, "blank": blank}
        columns["z_prime"] = z_prime(window, control_sd, blank_sd)
        order = np.argsort(ids)
        plates = cls(
            pa.table(columns), ids[order], offset[order], window[order], points.normalizes_rows
        )
        plates._warn(np.isnan(window), selection.normalize_within)
        return plates

    def attach(self, curves: CurveBatch) -> CurveBatch:
        """The batch with each point's `blank` and `window` in place of its `plate`."""
        columns = dict(curves.columns)
        # A point that the filter leaves out may be on a plate that was not measured.
        place = np.searchsorted(self.ids, plate := columns.pop("plate"))
        place[np.append(self.ids, np.uint64(0))[place] != plate] = len(self.ids)
        for name in "blank", "window":
            columns[name] = np.append(getattr(self, name), np.nan)[place]
        return replace(curves, columns=columns)

    def _warn(self, unusable: np.ndarray, names: tuple[str, ...]) -> None:
        if names and unusable.any():
            [first] = self.table.select(names).slice(unusable.argmax(), 1).to_pylist()
            warnings.warn(
                f"{unusable.sum():,} of {len(unusable):,} plates have no usable control or blank, "
                f"such as {first}. Curves with a point on one are reported as no_control; leave "
                "those plates out with `where` to fit the curves' other points.",
                stacklevel=2,
            )


def z_prime(window: np.ndarray, control_sd: np.ndarray, blank_sd: np.ndarray) -> np.ndarray:
    """An assay's Z′ = 1 − 3·(σ_control + σ_blank) / |control − blank|."""
    return 1 - 3 * (control_sd + blank_sd) / abs(window)


def normalized(points: dict[str, np.ndarray], sigma: Any, curves: CurveBatch) -> dict[str, Any]:
    """y, and what must change with it. Infinity keeps a curve with no control from being fitted."""
    y, blank, window = points["y"], curves.columns["blank"], curves.columns["window"]
    found = {"y": np.where(np.isnan(window) & ~np.isnan(y), np.inf, (y - blank) / window)}
    if sigma is not None:
        found["sigma"] = sigma / np.where(np.isnan(window), 1, abs(window))
    if points.keys() & {*LIMITS}:  # where the control is below the blank, y is turned over
        upper, lower = (points.get(role, False) for role in LIMITS)
        found["upper_limit"] = np.where(window < 0, lower, upper)
        found["lower_limit"] = np.where(window < 0, upper, lower)
    return found


def lack_control(curves: CurveBatch, y: np.ndarray) -> np.ndarray:
    """Which curves have a point on a plate with no usable control."""
    lacking = curves.wanted & ~np.isnan(y) & np.isnan(curves.columns["window"])
    return np.bincount(curves.curve_of_point[lacking], minlength=len(curves)) > 0


def off_control(curves: CurveBatch, x: np.ndarray, y: np.ndarray, used: np.ndarray) -> np.ndarray:
    """How far each curve's mean is from the control, where its shape could not show that.

    A drug that has its full effect at the lowest dose gives a level curve. This is mean(y) − 1 for
    a curve with no zero dose, if a t test finds that difference significant, and otherwise 0.
    """
    curve, y = curves.curve_of_point[used], y[used] - 1

    def total(values: Any) -> np.ndarray:
        return np.bincount(curve, values, len(curves))

    count = total(None)
    with np.errstate(all="ignore"):
        mean = total(y) / count
        error = np.sqrt(total((y - mean[curve]) ** 2) / (count - 1) / count)
        significant = 2 * special.stdtr(count - 1, -abs(mean) / error) < _OFF_CONTROL_P
    return np.where(significant & (total(x[used] == 0) == 0), mean, 0)
