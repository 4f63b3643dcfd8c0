"""What is written about each batch: a row for each curve, and on request one for each point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfit.catalog.curves import Curves
from jaxfit.catalog.job import Job
from jaxfit.catalog.request import PER_POINT
from jaxfit.data.arrays import Ragged
from jaxfit.inference.tables import with_keys

_POINT_DIAGNOSTICS = ("standardized_residuals", "leverage", "cooks_distance")


@dataclass(frozen=True)
class Tabulation:
    derive: Sequence[str] = ()
    interval: str | bool | None = None
    """The name of a method, or True to leave it to the result."""
    level: float = 0.95
    diagnostics: bool = False
    residuals: bool = False
    keep_result: bool = False

    def names(self, job: Job) -> list[str]:
        """The columns that are named after the user's keys and parameters."""
        ends = ["", "_err", *(["_low", "_high"] if self.interval else [])]
        estimates = [name + end for name in (*job.parameters, *self.derive) for end in ends]
        return [*job.request.by, *estimates]

    def __call__(self, job: Job, curves: Curves) -> tuple[dict[str, pa.Table], Any]:
        """Fit a batch. Gives its tables by kind, and the result itself if that is to be kept."""
        result = job.fit(curves)
        result = result.derive(*self.derive) if self.derive else result
        per_curve: dict[str, np.ndarray] = {}
        if self.interval:
            method = {} if job.mixture or self.interval is True else {"method": self.interval}
            for name, (low, high) in result.interval(self.level, **method).items():
                per_curve |= {f"{name}_low": low, f"{name}_high": high}
        diagnostics = result.diagnostics() if self.diagnostics else None
        if diagnostics is not None:
            per_curve |= {"aic": result.aic, "bic": result.bic} | diagnostics.columns()
        tables = {"fits": with_keys([*per_curve.items()], result.to_arrow())}
        if self.residuals:
            tables["points"] = _points(job, curves, result, diagnostics)
        return tables, result if self.keep_result else None


def _points(job: Job, curves: Curves, result: Any, diagnostics: Any) -> pa.Table:
    """Each point as it was fitted, except the blanks that have no y."""
    data = job.data(curves)
    predictors = data["x"] if isinstance(data["x"], tuple) else (data["x"],)
    names = ["x"] if len(predictors) == 1 else [f"x{i + 1}" for i in range(len(predictors))]
    columns = {name: x.values for name, x in zip(names, predictors, strict=True)}
    columns |= {role: data[role].values for role in ("y", *PER_POINT) if role in data}
    curve = np.repeat(np.arange(len(curves)), np.diff(curves.offsets))
    if job.mixture:
        columns["outlier_probability"] = _flat(result.outlier_probability)
    else:
        offered = np.isfinite([*columns.values()]).all(axis=0) & curves.columns.get("keep", True)
        residual, used = _flat(result.residuals), _flat(result.used)
        columns |= {"fit": columns["y"] - residual, "residual": residual, "used": used}
        columns["clipped"] = offered & ~used & (result.n_clipped > 0)[curve]
    if diagnostics is not None:
        columns |= {name: _flat(diagnostics[name]) for name in _POINT_DIAGNOSTICS}
    table = with_keys([*columns.items()], curves.keys.take(curve) if curves.keys else None)
    return table.filter(~np.isnan(columns["y"]))


def _flat(per_point: Ragged | np.ndarray) -> np.ndarray:
    return per_point.values if isinstance(per_point, Ragged) else per_point.ravel()
