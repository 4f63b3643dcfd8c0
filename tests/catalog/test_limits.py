"""Upper and lower limits in tables: how they are marked, and fits against SciPy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import optimize, stats

from jaxfit.catalog import fit_to_file

FLAGS = [False, True, False, False]


@pytest.mark.parametrize(
    "cells", ["false,true,,FALSE", "0,1,NA,0", "no,Yes,,n", "0.0,1.0,nan,0.0", "F,T,-99, f"]
)
@pytest.mark.parametrize("name", ["ul", "Upper Limit", "non-detection", "limit"])
def test_a_flag_as_it_is_typed(arguments, saved, cells, name):
    rows = "".join(f"{i},{i},{cell}\n" for i, cell in enumerate(cells.split(",")))
    path = saved(f"x,y,{name}\n{rows}")
    assert arguments(path, upper_limit=name, missing=[-99])["upper_limit"] == FLAGS


@pytest.mark.parametrize(
    "flags",
    [
        [False, True, None, False],
        [0, 1, np.nan, 0],
        pd.Categorical(["no", "yes", None, "no"]),
        pd.array([0, 1, None, 0], "Int8"),
    ],
)
def test_a_flag_in_memory(arguments, flags):
    table = {"x": range(4), "y": range(4), "flag": flags}
    assert arguments(table, lower_limit="flag")["lower_limit"] == FLAGS
    assert arguments(table, lower_limit="not flag")["lower_limit"] == [True, False, False, True]


def test_a_test_marks_the_limits(arguments, saved):
    path = saved("x,y,lod,seen,kind\n1,5,2,yes,=\n2,1,2,no,U\n3,4,,,\n4,9,2,y,L\n")
    for test in "y < lod", "not seen", "kind == 'U' and x > 0", "kind in ('U')":
        assert arguments(path, upper_limit=test)["upper_limit"] == FLAGS
    found = arguments(path, upper_limit="y < lod", limit_y="lod", lower_limit="kind = 'L'")
    assert found["y"] == [5, 2, 4, 2]
    assert found["lower_limit"] == [False, False, False, True]


def test_signs_in_the_cells_of_y(arguments, saved):
    path = saved("x;y\n1;5\n2;< 0,5\n3;≥9\n4;<LOD\n")
    signs = {"upper_limit": "<", "lower_limit": ">"}
    with pytest.warns(UserWarning, match="Some limits have no value"):
        found = arguments(path, **signs)
    np.testing.assert_array_equal(found["y"], [5, 0.5, 9, np.nan])
    assert found["upper_limit"] == [False, True, False, True]
    assert found["lower_limit"] == [False, False, True, False]
    with pytest.raises(ValueError, match=r"row 3, column 'y', holds '≥9'.*`lower_limit`"):
        arguments(path, upper_limit="<")

    wide = arguments(saved("name,1,2,3\na,4,<LOD,6\n"), wide=True, upper_limit="<", limit_y=0.1)
    assert (wide["y"], wide["upper_limit"]) == ([4, 0.1, 6], [False, True, False])


def test_flags_in_lists_and_in_listed_columns(arguments):
    curve = {"t": [1, 2, 3, 4], "f": [3, 1, 3, 3], "ul": [False, True, None, False]}
    nested = pa.table({"lc": [curve]})
    for flag in "lc.ul", "lc.f < 2":
        assert arguments(nested, x="lc.t", y="lc.f", upper_limit=flag)["upper_limit"] == FLAGS
    wide = {"a": [1, 2], "b": [3, 4], "a?": [False, False], "b?": [True, None]}
    found = arguments(wide, x=[0, 1], y=["a", "b"], upper_limit=["a?", "b?"])
    assert found["upper_limit"] == FLAGS


def test_a_limit_without_an_error_takes_that_of_the_nearest_measurement(arguments):
    table = {
        "id": [*"aaaaabbc"],
        "x": range(8),
        "y": [9, 1, 2, 8, 3, 1, 50, 1],
        "s": [0.9, None, 0.2, 0, 0.7, -99, 5, None],
        "ul": [0, 1, 0, 1, 1, 1, 0, 1],
    }
    options = {"by": "id", "sigma": "s", "upper_limit": "ul"}
    with pytest.warns(UserWarning, match="Some limits have no error"):
        found = arguments(table, **options)
    np.testing.assert_array_equal(found["sigma"], [0.9, 0.2, 0.2, 0.9, 0.7, 5, 5, np.nan])
    assert arguments(table, **options, limit_sigma=3)["sigma"] == [0.9, 3, 0.2, 3, 3, 3, 5, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upper_limit": "lod"}, r"row 1, column 'lod', holds 2.5, which is not true or false"),
        ({"upper_limit": "kind"}, r"row 2, column 'kind', holds 'U'"),
        ({"upper_limit": "y <"}, "Unknown column 'y <'.*Nor is it an SQL test"),
        ({"upper_limit": "y < lodd"}, "Did you mean 'lod'"),
        ({"upper_limit": "nope(y)"}, "upper_limit cannot be applied"),
        ({"upper_limit": ">"}, "marks the other kind"),
        ({"upper_limit": np.ones(2, bool)}, "the name of a column or an expression"),
        ({"limit_y": "lod"}, "needs upper_limit or lower_limit"),
        ({"upper_limit": "y < 2", "limit_sigma": 1}, "needs sigma"),
    ],
)
def test_a_fault_in_the_limits(arguments, options, message):
    table = {"x": [1, 2], "y": [1, 2], "lod": [2.5, 2.5], "kind": ["", "U"]}
    with pytest.raises((ValueError, TypeError), match=message):
        arguments(table, **options)


def test_non_detections_in_magnitudes_are_upper_limits_on_the_flux(lines, tmp_path):
    lines = lines[lines.id.isin(lines.id.unique()[1:5])].reset_index(drop=True)
    depth = lines.groupby("id").y.transform("quantile", 0.3)
    faint = lines.y < depth
    lines = lines.assign(y=lines.y.mask(faint, depth), sigma=lines.sigma.mask(faint, depth / 5))
    alerts = lines[["id", "x"]].assign(
        mag=(25 - 2.5 * np.log10(lines.y)).mask(faint),
        err=(2.5 / np.log(10) * lines.sigma / lines.y).mask(faint),
        depth=25 - 2.5 * np.log10(depth),
    )
    alerts.sample(frac=1, random_state=0).to_csv(tmp_path / "alerts.csv", index=False)
    fit_to_file(
        "line",
        tmp_path / "alerts.csv",
        tmp_path / "fits.parquet",
        **{"x": "x", "y": "mag", "sigma": "err", "by": "id", "from_mag": 25, "batch_points": 30},
        **{"upper_limit": "mag is null", "limit_y": "depth", "limit_sigma": 2.5 / np.log(10) / 5},
        residuals=tmp_path / "points.parquet",
    )
    fits = pd.read_parquet(tmp_path / "fits.parquet").set_index("id")
    points = pd.read_parquet(tmp_path / "points.parquet")
    for key, curve in lines.groupby("id"):

        def cost(line, curve=curve):
            z = (curve.y - line[0] - line[1] * curve.x) / curve.sigma
            return np.where(faint[curve.index], -2 * stats.norm.logcdf(z), z**2).sum()

        best = optimize.minimize(cost, [0, 1]).x
        found = fits.loc[str(key)]
        np.testing.assert_allclose([found.intercept, found.slope], best, atol=1e-4)
        own = points[points.id == str(key)].sort_values("x")
        assert own.upper_limit.tolist() == faint[curve.sort_values("x").index].tolist()
        np.testing.assert_allclose(own.fit, best[0] + best[1] * own.x, atol=1e-3)
        assert own.used.all()
