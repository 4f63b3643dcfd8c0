"""What is written about each batch: a row for each curve, and on request one for each point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfit.catalog.curves import Curves
from jaxfit.catalog.job import Job


@dataclass(frozen=True)
class Tabulation:
    derive: Sequence[str] = ()
    interval: str | None = None
    level: float = 0.95
    diagnostics: bool = False
    residuals: bool = False
    keep_result: bool = False

    def __call__(self, job: Job, curves: Curves) -> tuple[dict[str, pa.Table], Any]:
        """Fit a batch. Gives its tables by kind, and the result itself if that is to be kept."""
        result = job.fit(curves)
        result = result.derive(*self.derive) if self.derive else result
        fits = result.to_arrow()
        points = _points(job, curves, result) if self.residuals else None
        if self.interval:
            for name, limits in result.interval(self.level, self.interval).items():
                fits = _with(fits, dict(zip((f"{name}_low", f"{name}_high"), limits, strict=True)))
        tables = {"fits": fits} | ({} if points is None else {"points": points})
        return tables, result if self.keep_result else None


def _points(job: Job, curves: Curves, result: Any) -> pa.Table:
    """Each point as it was fitted, except the blanks that have no y."""
    data = job.data(curves)
    predictors = data["x"] if isinstance(data["x"], tuple) else (data["x"],)
    names = ["x"] if len(predictors) == 1 else [f"x{i + 1}" for i in range(len(predictors))]
    columns = {name: x.values for name, x in zip(names, predictors, strict=True)}
    columns |= {role: data[role].values for role in ("y", "sigma") if role in data}
    residual, used = result.residuals.values, result.used.values
    curve = np.repeat(np.arange(len(curves)), np.diff(curves.offsets))
    offered = np.isfinite([*columns.values()]).all(axis=0) & curves.columns.get("keep", True)
    clipped = offered & ~used & (result.n_clipped > 0)[curve]
    columns |= {"fit": columns["y"] - residual, "residual": residual}
    columns |= {"used": used, "clipped": clipped}
    table = _with(curves.keys.take(curve), columns) if curves.keys else pa.table(columns)
    return table.filter(~np.isnan(columns["y"]))


def _with(table: pa.Table, columns: dict[str, np.ndarray]) -> pa.Table:
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    return table
