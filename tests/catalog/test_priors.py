"""Priors, ties and formulas in tables, against closed forms."""

import json

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

from jaxfit import fit_table
from jaxfit.catalog.checkpoint import describe, fingerprint
from jaxfit.catalog.fitting import parse_prior, read_call
from jaxfit.parameters import Prior

COLUMNS = {"x": "x", "y": "y", "sigma": "sigma", "by": "id", "batch_points": 100}


@pytest.mark.parametrize(
    ("text", "prior"),
    [
        ("normal(−1, 2e-3)", Prior(-1, 0.002)),
        (" LogNormal (1,0.5)", Prior(1, 0.5, log=True)),
        ("truncated normal(10, 2, 0, inf)", Prior(10, 2, 0)),
        ("TruncatedNormal(loc=10, scale=2, high=12)", Prior(10, 2, high=12)),
        ("half_normal(3)", Prior(0, 3, 0)),
        ("uniform(0, top)", Prior(low=0, high="top")),
        ("normal(meta.t0, 'Error (d)')", Prior("meta.t0", "Error (d)")),
    ],
)
def test_a_prior_as_text(text, prior):
    assert parse_prior("a", text) == prior


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("normal", "is not of a form"),
        ("normal(1, 2) + 3", "is not of a form"),
        ("lognorml(1, 2)", "Did you mean 'lognormal'"),
        ("normal(1)", r"must be written normal\(mean, width\)"),
        ("normal(1,5, 0,2)", "must be written"),
        ("normal(1, 2, mean=3)", "must be written"),
        ("normal(print(1), 2)", r"has print\(1\), where a number"),
    ],
)
def test_a_mistake_in_a_prior(text, message):
    with pytest.raises(ValueError, match=message):
        parse_prior("a", text)


def test_a_prior_for_each_curve_reaches_its_batch(lines):
    mean, width = np.linspace(0, 5, 40), np.linspace(0.01, 0.05, 40)
    curve = pd.factorize(lines.id)[0]
    lines = lines.assign(expected=mean[curve], spread=width[curve])
    slopes = []
    for i, rows in lines.groupby(curve):  # a prior is one more row of the design
        design = np.column_stack([1 / rows.sigma, rows.x / rows.sigma])
        design, y = (
            np.vstack([design, [0, 1 / width[i]]]),
            [*rows.y / rows.sigma, mean[i] / width[i]],
        )
        slopes.append(np.linalg.lstsq(design, y)[0][1])
    by_id = pd.Series(mean, lines.id.unique()).sort_index()
    for prior in "normal(expected, spread)", dist.Normal(mean, width), Prior(by_id, "spread"):
        result = fit_table("line", lines, **COLUMNS, priors={"slope": prior})
        np.testing.assert_allclose(result.params["slope"], slopes, rtol=1e-6)
    for flat in (mean + 10, None), ("expected + 10", 99), dist.Uniform(mean + 10, 99):
        table = lines.assign(**{"expected + 10": lines.expected + 10})
        result = fit_table("line", table, **COLUMNS, priors={"slope": flat})
        np.testing.assert_allclose(result.params["slope"], mean + 10)


def test_a_formula_of_the_tables_own_names_with_a_tie(lines):
    table = lines.rename(columns={"x": "Time (h)"})
    options = COLUMNS | {"x": "Time (h)", "tied": {"level": "2 * rate"}}
    result = fit_table("level + rate * `Time (h)`", table, **options)
    column = (2 + lines.x) / lines.sigma
    sums = pd.DataFrame({"xy": column * lines.y / lines.sigma, "xx": column**2})
    sums = sums.groupby(lines.id, sort=False).sum()
    np.testing.assert_allclose(result.params["level"], 2 * sums.xy / sums.xx)
    np.testing.assert_allclose(result.stderr["level"], 2 / np.sqrt(sums.xx))


def test_the_record_of_a_run_shows_any_change_of_a_prior_or_a_tie():
    def record(**options):
        table_fit = read_call("line", x="x", y="y", **options)
        run = fingerprint(table_fit, None, describe(table_fit, options))
        return json.dumps(run, allow_nan=False)

    def offset(by):
        return lambda slope: slope + by

    priors = [
        dist.Normal(0, 1),
        dist.Normal(0, 2),
        dist.LogNormal(0, 1),
        Prior(0, 1),
        "normal(0,1)",
    ]
    priors += [dist.Normal(np.arange(99.0) + shift, 1) for shift in (0, 1)]
    records = [record(priors={"slope": prior}) for prior in priors]
    records += [record(tied={"intercept": offset(by)}) for by in (1, 2)]
    records += [record(p0={"slope": pd.Series([1, 2], [*order])}) for order in ("ab", "ba")]
    assert len(set(records)) == len(records)
    assert record(tied={"intercept": offset(1)}) in records
