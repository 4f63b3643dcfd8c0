"""What the report's script is given: a row for each curve, with its numbers and its picture.

The rows are an Arrow table until the page is written, so that a report can add and drop curves
without slicing any in Python. A column's name starts with what it is: a ``key``, a ``value`` of
the fit, its ``error`` or its ``note``. The others describe the picture.
"""

import re
import zlib
from base64 import b64encode
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfit.data.arrays import offsets_of, spans
from jaxfit.inference.derive import note_key
from jaxfit.inference.fits import Fits, group_labels
from jaxfit.inference.refits import in_blocks
from jaxfit.inference.tables import columns_of
from jaxfit.inference.wording import fitted_names
from jaxfit.plot.panels import Drawing, Style, Table, make_drawing, quantiles, take

MOST_POINTS = 5_000  # that are drawn of one curve
SIGNIFICANCE = "−log₁₀ p_flat"  # the height of a volcano plot
_BLOCK = 1_000  # curves drawn at a time, since each has hundreds of points until it is thinned
_BEND = 1 / 500  # of the data's height: a line may cut a corner by this much in each pass
_PASSES = 5  # each of which can drop every other point of a line
# Bits that are kept, of a value itself and of its curve's range, whichever is finer.
_BITS = {"x": (15, 18), "y": (14, 12), "other": (8, 0), "line": (0, 11)}
_NOT_IN_TABLE = {"chi2", "dof", "x_min", "x_max", "at_bound"}  # but shown for an open curve
_DOSES = r"[ie]c\d+(_\d+)?|k[md](_?\d+)?"  # the names of what is marked on the x axis


def value_columns(fits: Fits) -> dict[str, Any]:
    """The columns of the table of fits, under their kinds, and without the fixed parameters."""
    columns = dict(columns_of(fits))
    found: dict[str, Any] = {}
    for name in fits.params:
        own = {"value": name, "error": f"{name}_err", "note": note_key(name)}
        own = {kind: columns.pop(key) for kind, key in own.items() if key in columns}
        found |= {f"{kind} {name}": own[kind] for kind in own if name in fitted_names(fits)}
    return found | {f"value {name}": column for name, column in columns.items()}


def pictures(fits: Fits, style: Style) -> tuple[pa.Table, str]:
    """The columns that describe these curves' pictures, and what the residuals are called.

    The fits lie along one axis, with the curves of each group together.
    """
    firsts = np.flatnonzero(np.diff(group_labels(fits), prepend=-1))
    sizes = np.diff(firsts, append=len(fits))
    tables = []
    for groups in in_blocks(np.arange(len(firsts)), sizes, _BLOCK):
        drawing = make_drawing(fits[spans(firsts[groups], sizes[groups])], style)
        with np.errstate(all="ignore"):
            tables.append(_compact(drawing))
    return pa.concat_tables(tables), drawing.residual_name


def _compact(drawing: Drawing) -> pa.Table:
    """A drawing with no more points and no more digits than a screen can show."""
    count, points, lines = len(drawing.x_names), drawing.points, drawing.lines
    curve = drawing.curve[points["series"]]
    measured = np.where(points["clipped"] | (points["side"] != 0), np.nan, points["y"])
    width, height = (np.ptp(quantiles(v, curve, count, [0, 1]), 1) for v in (points["x"], measured))
    height[~(height > 0)] = 0  # which keeps every digit

    lengths = np.bincount(curve, minlength=count)
    stride = np.maximum(-(-lengths // MOST_POINTS), 1)
    points = take(points, (np.arange(len(curve)) - offsets_of(lengths)[curve]) % stride[curve] == 0)
    curve = drawing.curve[lines["series"]]
    along = np.where(drawing.axis.log[curve], np.log(lines["x"]), lines["x"])
    lines = take(lines, _corners(lines, along, _BEND * height[curve]))
    curve = drawing.curve[lines["series"]]  # a line from point to point can still be too long
    lines = take(lines, np.arange(len(curve)) % -(-np.bincount(curve) // MOST_POINTS)[curve] == 0)

    def as_lists(table: Table, bits: Mapping[str, tuple[int, int]]) -> pa.Array:
        curve = drawing.curve[table["series"]]
        columns = {"label": pa.array(drawing.labels, pa.string()).take(table["series"])}
        for name, values in take(table, slice(None), but="series").items():
            span = {"x": width}.get(name, height)[curve] if name in bits else np.inf
            columns[name] = rounded(values.astype(float), span, *bits.get(name, _BITS["other"]))
        offsets = offsets_of(np.bincount(curve, minlength=count))
        return pa.LargeListArray.from_arrays(offsets, pa.record_batch(columns).to_struct_array())

    of_lines = {"x": _BITS["x"], **dict.fromkeys(["y", "low", "high"], _BITS["line"])}
    return pa.table(
        {
            "points": as_lists(points, {name: _BITS[name] for name in "xy"}),
            "lines": as_lists(lines, of_lines),
            "x_name": pa.array(drawing.x_names, pa.string()),
            "log": drawing.axis.log,
            "period": drawing.axis.period,
            "stride": stride,
        }
    )


def _corners(lines: Table, along: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """The rows that lines need: a point goes if it is near the chord between its neighbours."""
    kept, heights = np.arange(len(along)), [lines[name] for name in lines.keys() - {"x", "series"}]
    for _ in range(_PASSES):
        before, point, after = slice(0, -2, 2), slice(1, -1, 2), slice(2, None, 2)
        x, series, allowed = along[kept], lines["series"][kept], tolerance[kept[point]]
        share = np.where(x[point] == x[before], 0, (x[point] - x[before]) / (x[after] - x[before]))
        spare = series[before] == series[after]
        for y in (column[kept] for column in heights):
            a, b, c = y[before], y[point], y[after]
            level = ((a == b) & (b == c)) | (np.isnan(a) & np.isnan(b) & np.isnan(c))
            spare &= level | (abs(a + share * (c - a) - b) <= allowed)
        kept = np.delete(kept, 1 + 2 * np.flatnonzero(spare))
    return kept


def rounded(values: np.ndarray, span: Any, own_bits: int, span_bits: int) -> np.ndarray:
    """The values to a power of two, so that their last bytes are zeros and take no room."""
    with np.errstate(all="ignore"):
        step = 2 ** np.floor(np.log2(np.fmin(abs(values) / 2**own_bits, span / 2**span_bits)))
        found = np.round(values / step) * step
    return np.where(np.isfinite(found), found, values)


def sizes_of(rows: pa.Table) -> np.ndarray:
    """How many points each curve's picture holds, with those of its lines."""
    parts = [name for name in ("points", "lines") if name in rows.column_names]
    lengths = (pc.list_value_length(rows[name]).fill_null(0).to_numpy() for name in parts)
    return sum(lengths, np.zeros(len(rows), int))


# As JSON.


def packed(values: Any) -> dict[str, str]:
    """Float64 laid out byte plane by byte plane, which deflates well, and in base64."""
    planes = np.ascontiguousarray(values, "<f8").view(np.uint8).reshape(-1, 8).T
    return {"packed": b64encode(zlib.compress(planes.tobytes(), 4)).decode()}


def texts(column: Any) -> list[str]:
    return ["" if value is None else str(value) for value in column.to_pylist()]


def column_data(name: str, column: Any, key: bool = False) -> dict[str, Any]:
    """One column of a table on the page. A key is text, so that a long id keeps its digits."""
    if key or pa.types.is_string(column.type):
        return {"name": name, "key": key, "text": True, "values": texts(column)}
    whole = pa.types.is_integer(column.type)
    return {"name": name, "whole": whole, "values": packed(column.to_numpy())}


def table_data(rows: pa.Table, logs: Collection[str]) -> list[dict[str, Any]]:
    """The table's columns: the keys, the status and any call, and then the numbers."""
    kinds = [full.partition(" ")[::2] for full in rows.column_names]
    keys = [column_data(name, rows[f"key {name}"], True) for kind, name in kinds if kind == "key"]
    columns = []
    for name in (name for kind, name in kinds if kind == "value"):
        column = column_data(name, rows[f"value {name}"]) | {"log": name in logs}
        if ("error", name) in kinds:
            column["errors"] = packed(rounded(rows[f"error {name}"].to_numpy(), np.inf, 12, 0))
            column["marked"] = bool(re.fullmatch(_DOSES, name, re.IGNORECASE))
        elif name in ("status", "call"):
            column["choices"] = sorted({*texts(rows[f"value {name}"])})
        else:
            unclipped = name == "n_clipped" and not rows["value n_clipped"].to_numpy().any()
            column["hidden"] = unclipped or name == SIGNIFICANCE  # but for the scatter plot
            column["unlisted"] = column["hidden"] or name in _NOT_IN_TABLE
        if ("note", name) in kinds:
            column["notes"] = texts(rows[f"note {name}"])
        columns.append(column)
    return keys + sorted(columns, key=lambda column: "choices" not in column)


def picture_data(rows: pa.Table) -> dict[str, Any]:
    """The points and the lines of all curves end to end, and how each curve's are drawn."""
    found: dict[str, Any] = {}
    if "points" not in rows.column_names:  # no result held its points
        nothing = {"offsets": [0] * (len(rows) + 1), "columns": {}}
        return {"points": nothing, "lines": nothing, "labels": [], "curves": {"stride": []}}
    flat = {name: pc.list_flatten(rows[name]).combine_chunks() for name in ("points", "lines")}
    labels = pc.unique(flat["points"].field("label"))
    for name, table in flat.items():
        columns = {field.name: table.field(field.name) for field in table.type}
        columns["label"] = pc.index_in(columns["label"], labels)
        found[name] = {
            "offsets": packed(offsets_of(sizes_of(rows.select([name])))),
            "columns": {key: packed(values) for key, values in columns.items()},
        }
    curves = {name: packed(rows[name].cast("float64")) for name in ("log", "period", "stride")}
    found["curves"] = curves | {"x_name": texts(rows["x_name"])}
    return found | {"labels": labels.to_pylist()}


def point_values(rows: pa.Table, name: str) -> np.ndarray:
    """One column of the points of all curves."""
    if "points" not in rows.column_names:
        return np.empty(0)
    return pc.struct_field(pc.list_flatten(rows["points"]), name).to_numpy()


def common_range(rows: pa.Table, normalized: bool) -> list[float]:
    """A y axis for all curves. For normalised ones it spans the blank and the control."""
    y = point_values(rows, "y")
    low, high = np.percentile(y, [0.2, 99.8]) if len(y) else (0, 1)
    if normalized:
        low, high = np.clip(low, -0.5, 0), np.clip(high, 1, 2)
    margin = (high - low) / 14 or 1
    return [float(low - margin), float(high + margin)]


def histogram(values: np.ndarray, log: bool) -> dict[str, Any]:
    """The edges and counts of finite ``values``, but for those that lie very far out."""
    low, high = np.percentile(values, [2, 98])
    log = low > 0 and (log or high > 300 * low)
    shown = np.log10(np.maximum(values, 1e-300)) if log else values
    lower, upper = np.percentile(shown, [10, 90])
    if upper > lower:
        shown = shown[abs(shown - (lower + upper) / 2) <= 2 * (upper - lower)]
    first, last = shown.min(), shown.max()
    pad = 0 if last - first > 1e-9 * abs(last) else max(abs(last) / 20, 0.5)
    edges = np.linspace(first - pad, last + pad, int(np.clip(2 * len(shown) ** 0.5, 5, 50)) + 1)
    return {
        "edges": (10**edges if log else edges).tolist(),
        "counts": np.histogram(shown, edges)[0].tolist(),
        "median": float(np.median(values)),
        "log": bool(log),
    }
