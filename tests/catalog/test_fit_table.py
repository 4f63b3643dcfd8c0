"""Fits of tables, against NumPy and SciPy on each group."""

import inspect
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm

import jaxfit
from jaxfit import FitWarning, Status, fit_table, models
from jaxfit.catalog import fit_to_file
from jaxfit.catalog.fitting import read_call
from jaxfit.catalog.run import open_catalog

COLUMNS = {"x": "x", "y": "y", "sigma": "sigma", "by": "id"}


def polyfit(frame):
    """Each curve's id, slope and error of the slope, in order of appearance."""
    rows = []
    for key, curve in frame.groupby("id", sort=False):
        line, cov = np.polyfit(curve.x, curve.y, 1, w=1 / curve.sigma, cov="unscaled")
        rows.append((key, line[0], np.sqrt(cov[0, 0])))
    return pd.DataFrame(rows, columns=["id", "slope", "slope_err"])


def assert_fits(result, frame):
    expected = polyfit(frame)
    found = result.to_pandas()
    assert found.columns[0] == "id"
    assert found.id.tolist() == expected.id.tolist()
    np.testing.assert_allclose(found[["slope", "slope_err"]], expected.iloc[:, 1:], rtol=1e-8)


@pytest.mark.parametrize("batch_points", [100, None])
def test_rows_in_any_order(lines, batch_points):
    shuffled = lines.sample(frac=1, random_state=1)
    shuffled["id"] = shuffled.id.astype(object).where(shuffled.id != lines.id[0], 5)
    assert_fits(fit_table(models.line, shuffled, **COLUMNS, batch_points=batch_points), shuffled)


def test_progress_and_a_result_without_its_points(lines, capsys):
    result = fit_table("line", lines, **COLUMNS, keep_data=False, progress=True)
    assert "100%" in capsys.readouterr().err
    assert_fits(result, lines)
    with pytest.raises(ValueError, match="does not hold"):
        result.diagnostics()


def test_a_table_without_by_is_one_curve(lines):
    curve = lines[lines.id == lines.id[0]]
    result = fit_table(models.line, curve, x="x", y="y", sigma=0.5)
    line, cov = np.polyfit(curve.x, curve.y, 1, cov="unscaled")
    assert np.ndim(result.params["slope"]) == 0
    assert result.params["slope"] == pytest.approx(line[0])
    assert result.stderr["slope"] == pytest.approx(0.5 * np.sqrt(cov[0, 0]))


def test_a_filter_leaves_points_out_but_loses_no_curve(lines):
    lines["flag"] = (lines.id == lines.id[0]) | (lines.index % 9 == 0)
    with pytest.warns(FitWarning) as caught:
        result = fit_table("line", lines, **COLUMNS, where="not flag", clip=9, batch_points=100)
    assert len(caught) == 1
    assert result.status[0] == Status.TOO_FEW_POINTS
    assert_fits(result[1:], lines[~lines.flag])


def test_columns_and_arrays_give_values_for_each_curve(lines):
    lines["start"] = pd.factorize(lines.id)[0]
    weight = lines.x / lines.sigma**2
    sums = pd.DataFrame({"xy": weight * (lines.y - lines.start), "xx": weight * lines.x})
    sums = sums.groupby(lines.start).sum()
    for start in ("start", np.arange(40)):
        result = fit_table("line", lines, **COLUMNS, fixed={"intercept": start}, batch_points=100)
        np.testing.assert_allclose(result.params["slope"], sums.xy / sums.xx)
    with pytest.raises(ValueError, match="'x' gives a parameter's value, so it must be constant"):
        fit_table("line", lines, **COLUMNS, bounds={"slope": (None, "x")})
    for count in (39, 41):
        with pytest.raises(ValueError, match=f"{count} values"):
            fit_table("line", lines, **COLUMNS, fixed={"intercept": np.zeros(count)})


def test_a_shared_slope_within_groups_that_are_scattered(lines):
    lines["plate"] = pd.factorize(lines.id)[0] % 10
    result = fit_table(
        "line", lines, **COLUMNS, shared=["slope"], share_within="plate", batch_points=100
    ).to_pandas()
    for plate, rows in lines.groupby("plate"):
        design = np.column_stack([rows.x, pd.get_dummies(rows.id)]) / rows[["sigma"]].to_numpy()
        slope = np.linalg.lstsq(design, rows.y / rows.sigma)[0][0]
        np.testing.assert_allclose(result.slope[result.plate == plate], [slope] * 4, rtol=1e-6)


def test_magnitudes_become_flux(lines):
    lines = lines[lines.y > 0]
    magnitudes = lines.assign(
        y=25 - 2.5 * np.log10(lines.y), sigma=2.5 / np.log(10) * lines.sigma / lines.y
    )
    assert_fits(fit_table("line", magnitudes, **COLUMNS, from_mag=25), lines)


def test_several_predictors(lines):
    table_fit = read_call(None, x=("x", "sigma"), y="y")
    with open_catalog(table_fit, lines) as catalog:
        x = table_fit.data(next(catalog.batches()))["x"]
    assert isinstance(x, tuple)
    np.testing.assert_array_equal([each[0] for each in x], [lines.x, lines.sigma])


def test_bad_rows_of_lists_spoil_only_themselves():
    x, y, sigma = [1, 2, 3, 4, 5], [3, 5, 7, 9, 11], [1] * 5
    table = pa.table({"x": [x, x, None, x], "y": [y, y[1:], None, y], "s": [sigma] * 4})
    with pytest.warns(FitWarning):
        fits = fit_table("line", table, x="x", y="y", sigma="s").to_pandas()
    assert fits.status.tolist() == ["converged", "bad_data", "too_few_points", "converged"]
    np.testing.assert_allclose(fits.slope[[0, 3]], 2)


@pytest.mark.parametrize("empty", [None, np.nan, " "])
def test_rows_without_an_id_are_not_a_curve(lines, empty):
    stray = lines.id.isin(lines.id.unique()[:2])
    ids = pd.factorize(lines.id)[0].astype(float if empty is np.nan else str)
    table = {name: lines[name] for name in lines} | {"id": np.where(stray, empty, ids)}
    with pytest.warns(FitWarning), pytest.warns(UserWarning, match="an empty 'id'"):
        result = fit_table("line", table, **COLUMNS)
    assert result.status[0] == Status.BAD_DATA
    assert np.isnan(result.params["slope"][0])
    np.testing.assert_allclose(result.params["slope"][1:], polyfit(lines[~stray]).slope)


def test_an_empty_table_gives_an_empty_result_with_its_columns(lines):
    fits = fit_table("line", lines[:0], **COLUMNS).to_pandas()
    assert len(fits) == 0
    assert list(fits.columns[:3]) == ["id", "intercept", "intercept_err"]


def test_a_glm_on_columns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(size=(30, 3)), columns=["age", "dose", "exposure"])
    table["count"] = rng.poisson(np.exp(2 + table.dose + table.exposure))
    result = fit_table(
        "linear", table, x=["age", "dose"], y="count", family="poisson", offset="exposure"
    )
    design = sm.add_constant(table[["age", "dose"]])
    expected = sm.GLM(table["count"], design, sm.families.Poisson(), offset=table.exposure).fit()
    assert result.names == ("intercept", "age", "dose")
    np.testing.assert_allclose(list(result.params.values()), expected.params, atol=1e-5)


def test_a_covariance_for_the_rows_of_every_curve(lines):
    cov = 0.5 ** abs(np.subtract.outer(range(5), range(5)))
    equal = lines.groupby("id").head(5)[:10]
    result = fit_table("line", equal, x="x", y="y", by="id", y_cov=cov)
    expected = sm.GLS(equal.y[-5:], sm.add_constant(equal.x[-5:]), cov).fit()
    assert result.params["slope"][-1] == pytest.approx(expected.params["x"])
    with pytest.raises(ValueError, match="With y_cov, every curve"):
        fit_table("line", lines, x="x", y="y", by="id", y_cov=cov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "why"}, "Unknown column 'why'"),
        ({"sigma": "sigm"}, "Did you mean 'sigma'"),
        ({"share_within": "id"}, "needs `shared`"),
        ({"x": None}, "Name the columns x and y"),
        ({"wide": True}, "Leave out x and y"),
        ({"chains": 8}, "needs mixture=True"),
        ({"groups": [0]}, "in share_within"),
        ({"batch_points": 0}, "at least 1"),
        ({"from_mag": 25, "y_cov": np.eye(2)}, "cannot convert y_cov"),
    ],
)
def test_a_fault_in_the_call(lines, options, message):
    with pytest.raises(ValueError, match=message):
        jaxfit.fit_table(models.line, lines, **COLUMNS | options)


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


@pytest.mark.parametrize("verb", [fit_table, fit_to_file])
def test_the_keywords_are_those_of_the_verbs_for_arrays_and_are_described(verb):
    own = keywords(verb)
    for other in jaxfit.fit, jaxfit.fit_linear, jaxfit.fit_mixture, fit_table:
        for name, default in keywords(other).items():
            if name not in ("groups", "dim", "keep_data"):
                assert own[name] in (default, None), name  # None leaves it to the verb
    section = inspect.getdoc(verb).split("----------\n")[1].split("\n\n")[0]
    described = re.findall(r"\w+", " ".join(re.findall(r"^\w[\w, ]*", section, re.MULTILINE)))
    assert sorted(described) == sorted(inspect.signature(verb).parameters)
    with pytest.raises(TypeError, match="Did you mean 'share_within'"):
        verb("line", {}, sharewithin="id")


def test_a_series_of_values_is_paired_with_the_curves_by_its_labels():
    table = pd.DataFrame({"id": [*"bbbaaaccc"], "x": [1, 2, 3] * 3})
    intercepts = pd.Series({"a": 10.0, "b": 20.0, "c": 30.0})
    table["y"] = table.id.map(intercepts) + 2 * table.x
    options = {"x": "x", "y": "y", "sigma": 1, "by": "id", "batch_points": 3}
    result = fit_table("line", table, fixed={"intercept": intercepts}, **options)
    np.testing.assert_allclose(result.params["slope"], 2)


def test_a_quantity_is_not_stripped_beside_a_table():
    from astropy import units

    table = {"x": [1, 2, 3], "y": [2, 4, 6]}
    with pytest.raises(TypeError, match="plain numbers"):
        fit_table("line", table, x="x", y="y", sigma=3 * units.mJy)
