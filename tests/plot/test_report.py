import pickle
import re
from html import unescape
from inspect import signature

import numpy as np
import pytest
from scipy import stats

import jaxfit
from jaxfit import models
from jaxfit.plot import report
from jaxfit.plot.report import Report

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
X = np.linspace(0, 2, 20)


def captions(page, heading):
    section = page.split(f"<h2>{heading}</h2>")[1].split("<h2>")[0]
    return [unescape(name) for name in re.findall("<b>(.*?)</b>", section)]


def test_page_of_two_batches(monkeypatch):
    monkeypatch.setattr(report, "_SHOWN", 1)
    noise = np.geomspace(0.01, 3, 21)
    y = 1 + 2 * X + noise[:, None] * (-1) ** np.arange(20)
    y[5, 0] = np.inf
    ids = [f"{2**62 + i}" for i in range(20)] + ["<i>R&D</i>"]
    table = {"id": np.repeat(ids, 20), "x": np.tile(X, 21), "y": y.ravel()}
    result = jaxfit.fit_table(models.line, table, x="x", y="y", by="id")
    gathered = Report("A <plate>", xlabel=r"$\nonsense$", ylabel="$_$")
    gathered.add(result[:8])
    gathered.add(result[8:])
    page = gathered.html()

    assert re.findall(r'<tr><td>(\w+)</td><td class="number">(\d+)', page) == [
        ("converged", "20"),
        ("bad_data", "1"),
    ]
    assert captions(page, "Parameters") == ["intercept", "slope", "rms residual"]
    assert captions(page, "Best fits") == [ids[0]]
    assert captions(page, "Typical fits") in ([ids[10]], [ids[11]])
    assert captions(page, "Worst fits") == [ids[20], ids[19]]
    assert captions(page, "Not ok: bad_data") == [ids[5]]
    assert "<i>" not in page and "<plate>" not in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))


def test_memory_does_not_grow_with_the_batches(monkeypatch):
    monkeypatch.setattr(report, "_SAMPLED", 100)
    gathered, random, sizes = Report(), np.random.default_rng(0), []
    for _ in range(6):
        gathered.add(jaxfit.fit(models.line, X, random.normal(X, 1, (200, 20))))
        sizes.append(len(pickle.dumps(gathered)))
    assert sizes[-1] < 1.2 * sizes[1]


def test_no_fits_and_mixed_fits():
    gathered = Report()
    assert "There are no fits." in gathered.html()
    gathered.add(jaxfit.fit(models.line, X, X**2).without_data())
    with pytest.raises(ValueError, match="same model and options"):
        gathered.add(jaxfit.fit(models.line, X, X**2, 0.1))


def test_captions_have_profile_intervals_where_the_errors_do_not_tell(monkeypatch):
    monkeypatch.setattr(report, "_SHOWN", 1)
    y = 1 + 2 * X + 0.3 * (-1) ** np.arange(20)
    line, gathered = stats.linregress(X, y), Report()
    gathered.add(jaxfit.fit(models.line, X, [y], bounds={"slope": (None, 2)}))
    low = line.slope - stats.t.ppf(0.975, 18) * line.stderr
    assert f"(95%: {low:.2f} to 2.00)" in gathered.html()


def test_the_options_are_those_of_plot():
    plot = signature(jaxfit.FitResult.plot).parameters
    for name, option in signature(Report).parameters.items():
        if name not in ("title", "residuals"):  # plot's residuals depend on its ax
            assert (option.default, option.annotation) == (
                plot[name].default,
                plot[name].annotation,
            )
    with pytest.raises(TypeError, match="Did you mean 'xlabel'"):
        Report(x_label="t")
    with pytest.raises(ValueError, match="fold must be a positive number"):
        Report(fold=-1)


def test_fits_with_priors_and_no_degree_of_freedom_are_ranked(monkeypatch):
    from numpyro import distributions

    monkeypatch.setattr(report, "_SHOWN", 1)
    priors = dict.fromkeys(["c0", "c1"], distributions.Normal(0, 1))
    options = {"priors": priors, "tied": {"c2": "2 * c1"}}
    gathered = Report()
    gathered.add(jaxfit.fit(models.polynomial(2), [0], [[1], [3], [2]], 1, **options))
    page = gathered.html()
    assert captions(page, "Parameters") == ["c0", "c1", "c2", "χ²/dof"]
    assert captions(page, "Typical fits") == ["curve 2"]
    assert captions(page, "Worst fits") == ["curve 1", "curve 2"]
