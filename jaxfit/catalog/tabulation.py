"""What ``fit_to_file`` says about a batch: a row for each curve, and one for each point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfit.catalog.batches import CurveBatch
from jaxfit.catalog.fitting import TableFit
from jaxfit.catalog.selection import PER_POINT, fold
from jaxfit.catalog.writers import Pieces
from jaxfit.data.arrays import Ragged
from jaxfit.inference.diagnostics import Diagnostics
from jaxfit.inference.screening import OFF_CONTROL, call_hits, control_offsets, effects
from jaxfit.inference.tables import estimate_columns, status_column, with_keys
from jaxfit.noise import LIMITS
from jaxfit.result import FitResult, compare

_FIT_COLUMNS = "chi2", "dof", "n_points", "n_clipped", "x_min", "x_max", "p_flat", "at_bound"
_POSTERIOR_COLUMNS = "n_points", "n_outliers", "r_hat", "ess", "divergences", "ok"
_COMPARISON_COLUMNS = "versus_chi2", "versus_status", "delta_aic", "p_compare", "preferred"
_RESIDUAL_COLUMNS = "fit", "residual", "used", "clipped"
_POINT_DIAGNOSTICS = "standardized_residuals", "leverage", "cooks_distance"
_DECISIVE_AIC = 2  # a smaller difference is usually read as no evidence


@dataclass(frozen=True)
class Tabulation:
    """What to add to a fit's own columns. The fields are `fit_to_file`'s keywords."""

    derive: Sequence[str] = ()
    interval: str | bool | None = None
    level: float = 0.95
    diagnostics: bool = False
    residuals: bool = False
    hits: bool = False
    invert: Sequence[float] = ()
    versus: TableFit | None = None
    keep_result: bool = False

    def column_names(self, table_fit: TableFit) -> dict[str, list[str]]:
        """Those that follow the keys in each kind of table, as far as they are known unfitted."""
        fits = _estimate_names(table_fit, self.derive, ["_low", "_high"] if self.interval else [])
        fits += [*(_POSTERIOR_COLUMNS if table_fit.mixture else _FIT_COLUMNS), "status"]
        fits += [_inverse_name(y) + end for y in self.invert for end in ("", "_err")]
        selection = table_fit.selection
        roles = [role for role in PER_POINT if role in selection.per_point]
        points = [*_predictor_names(len(selection.x)), "y", *roles, *selection.limits]
        points += ["outlier_probability"] if table_fit.mixture else _RESIDUAL_COLUMNS
        if self.diagnostics:
            fits += ["aic", "bic", *Diagnostics.per_curve]
            fits += [name + end for name in table_fit.parameters for end in ("_t", "_p")]
            points += _POINT_DIAGNOSTICS
        if self.hits:
            fits += ["effect", *[OFF_CONTROL] * bool(selection.references), "q_flat", "call"]
        if self.versus:
            fits += [*(f"versus_{n}" for n in _estimate_names(self.versus)), *_COMPARISON_COLUMNS]
        return {"fits": fits, "points": points}

    def __call__(self, table_fit: TableFit, curves: CurveBatch) -> tuple[dict[str, pa.Table], Any]:
        """Fit a batch. Gives its tables by kind, and the result itself if that is to be kept."""
        fitted = table_fit.fit(curves)
        result = fitted.derive(*self.derive) if self.derive else fitted
        per_curve: dict[str, Any] = {}
        if self.interval:
            method = {} if table_fit.mixture or self.interval is True else {"method": self.interval}
            for name, (low, high) in result.interval(self.level, **method).items():
                per_curve |= {f"{name}_low": low, f"{name}_high": high}
        if self.invert:
            x, error = result.invert(np.array(self.invert))
            for i, name in enumerate(map(_inverse_name, self.invert)):
                per_curve |= {name: x[:, i], f"{name}_err": error[:, i]}
        diagnostics = result.diagnostics() if self.diagnostics else None
        if diagnostics is not None:
            per_curve |= {"aic": result.aic, "bic": result.bic} | diagnostics.columns()
        if self.versus:
            per_curve |= _comparison(fitted, self.versus.fit(curves), 1 - self.level)
        if self.hits:  # the calls need every batch: see `with_calls`
            per_curve["effect"] = effects(fitted._fits)
            if table_fit.selection.references:
                per_curve[OFF_CONTROL] = control_offsets(fitted._fits)
        tables = {"fits": with_keys([*per_curve.items()], result.to_arrow())}
        if self.residuals:
            tables["points"] = _point_table(table_fit, curves, result, diagnostics)
        return tables, result if self.keep_result else None


def with_calls(pieces: Pieces, fdr: float, min_effect: float | None) -> Pieces:
    """The fits with `q_flat` and `call`. Only three numbers for each curve are held at once."""

    def evidence(piece: pa.Table) -> list[Any]:
        offset = piece[OFF_CONTROL] if OFF_CONTROL in piece.column_names else np.zeros(len(piece))
        return [np.array(column) for column in (piece["effect"], piece["p_flat"], offset)]

    effect, p, offset = np.hstack([evidence(piece) for piece in pieces()])
    q, calls = call_hits(effect, p, fdr, min_effect, offset)

    def called() -> Iterator[pa.Table]:
        first = 0
        for piece in pieces():
            rows = slice(first, first := first + len(piece))
            yield piece.append_column("q_flat", [q[rows]]).append_column("call", calls[rows])

    return called


def _comparison(first: FitResult, second: FitResult, alpha: float) -> dict[str, Any]:
    """The second model's estimates, and which of the two the data support.

    The one with more parameters must pass the test at ``alpha``. Between equals, AIC decides.
    """
    found, fits = compare(first, second), second._fits
    estimates = estimate_columns(fits.params, fits.stderr, fits)
    columns = {f"versus_{name}": values for name, values in estimates}
    second_is_larger = len(fits.parameters.free) > len(first._fits.parameters.free)
    if len(fits.parameters.free) == len(first._fits.parameters.free):
        second_is_larger = fits.solution.dof < first._fits.solution.dof  # by what it shares
    tested, decisive = ~np.isnan(found.p_value), abs(found.delta_aic) >= _DECISIVE_AIC
    second_wins = np.where(tested, (found.p_value < alpha) == second_is_larger, found.delta_aic < 0)
    choice = np.where(tested | (decisive & (found.extra == 0)), second_wins, 2)
    names = first.model.name, second.model.name
    names = names if names[0] != names[1] else ("model", "versus")
    preferred = pa.array([*names, "unclear"]).take(choice.astype(np.int8))
    rest = second.chi2, status_column(second.status), found.delta_aic, found.p_value, preferred
    return columns | dict(zip(_COMPARISON_COLUMNS, rest, strict=True))


def _estimate_names(
    table_fit: TableFit, derived: Sequence[str] = (), ends: Sequence[str] = ()
) -> list[str]:
    """A parameter that is fixed at the key of its own name is left to that column."""
    fixed, keys = table_fit.options.get("fixed", {}), table_fit.selection.by
    shown = [n for n in keys if n in fixed and fold(str(fixed[n])) == fold(n)]
    names = [n + end for n in (*table_fit.parameters, *derived) for end in ("", "_err", *ends)]
    return [name for name in names if name not in shown]


def _inverse_name(y: float) -> str:
    return f"x_at_{y:.15g}"


def _point_table(
    table_fit: TableFit, curves: CurveBatch, result: Any, diagnostics: Any
) -> pa.Table:
    """Each point as it was fitted, except the blanks that have no y."""
    data = table_fit.data(curves)
    predictors = data["x"] if isinstance(data["x"], tuple) else (data["x"],)
    names = _predictor_names(len(predictors))
    columns = {name: x.values for name, x in zip(names, predictors, strict=True)}
    columns |= {role: data[role].values for role in ("y", *PER_POINT, *LIMITS) if role in data}
    curve = curves.curve_of_point
    if table_fit.mixture:
        columns["outlier_probability"] = _flat(result.outlier_probability)
    else:
        known = [v.astype(bool) if v.dtype == object else np.isfinite(v) for v in columns.values()]
        offered = np.all(known, axis=0) & curves.wanted
        residual, used = _flat(result.residuals), _flat(result.used)
        columns |= {"fit": columns["y"] - residual, "residual": residual, "used": used}
        columns["clipped"] = offered & ~used & (result.n_clipped > 0)[curve]
    if diagnostics is not None:
        columns |= {name: _flat(diagnostics[name]) for name in _POINT_DIAGNOSTICS}
    table = with_keys([*columns.items()], curves.keys.take(curve) if curves.keys else None)
    return table.filter(~np.isnan(columns["y"]))


def _predictor_names(count: int) -> list[str]:
    return [f"x{i + 1}" for i in range(count)] if count > 1 else ["x"]


def _flat(per_point: Ragged | np.ndarray) -> np.ndarray:
    return per_point.values if isinstance(per_point, Ragged) else per_point.ravel()
