import json
import pickle
import re
import zlib
from base64 import b64decode
from html import unescape
from inspect import signature

import numpy as np
import pytest
from plotly.offline import get_plotlyjs
from scipy import stats

import jaxfit
from jaxfit import models
from jaxfit.plot import explorer, report
from jaxfit.plot.report import Report

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
X = np.linspace(0, 2, 20)


def captions(page, heading):
    section = page.split(f"<h2>{heading}</h2>")[1].split("<h2>")[0]
    return [unescape(name) for name in re.findall("<b>(.*?)</b>", section)]


def data_of(page):
    """What the page's script is given, with the table's columns by name."""

    def unpacked(entry):
        if "packed" not in entry:
            return entry
        planes = np.frombuffer(zlib.decompress(b64decode(entry["packed"])), np.uint8)
        return planes.reshape(8, -1).T.copy().view("<f8").ravel()

    data = json.loads(re.search('id="data".*?>(.*?)</script>', page)[1], object_hook=unpacked)
    return data | {"table": {column["name"]: column["values"] for column in data["columns"]}}


def of_curve(table, row):
    first, last = table["offsets"][row : row + 2].astype(int)
    return {name: column[first:last] for name, column in table["columns"].items()}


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
    own = page.replace(get_plotlyjs(), "")
    assert "<i>" not in own and "<plate>" not in own
    assert not re.search("(src|href)=", own)


def test_memory_does_not_grow_with_the_batches(monkeypatch):
    monkeypatch.setattr(report, "_SAMPLED", 100)
    monkeypatch.setattr(report, "_MOST_CURVES", 300)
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
        # plot's residuals depend on its ax
        if name not in ("title", "residuals", "normalized", "fdr", "min_effect", "intervals"):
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


def test_beyond_the_limit_the_hits_stay_and_are_called_over_the_whole_catalog(monkeypatch):
    monkeypatch.setattr(report, "_MOST_CURVES", 200)
    slope = np.where(np.arange(600) % 20, 0, -3)
    y = np.random.default_rng(1).normal(slope[:, None] * X, 1)
    gathered = Report(fdr=0.1)
    for batch in np.split(y, 3):
        gathered.add(jaxfit.fit(models.line, X, batch))
    page = gathered.html()
    table = data_of(page)["table"]
    rows = [int(name.split()[1]) for name in table["curve"]]

    lines = [stats.linregress(X, own) for own in y]
    q = stats.false_discovery_control([line.pvalue for line in lines])
    effect = np.array([2 * line.slope for line in lines])
    assert len(rows) == 200 and {*np.flatnonzero(q <= 0.1)} <= {*rows}
    assert np.histogram(rows, [0, 200, 400, 600])[0].min() > 45  # no batch is favoured
    np.testing.assert_allclose(table["q_flat"], q[rows], rtol=1e-6)
    np.testing.assert_allclose(table["effect"], effect[rows], rtol=1e-6)
    assert f'<td>down</td><td class="number">{((q <= 0.1) & (effect < 0)).sum()}<' in page
    assert "room for 200 of the 600 curves" in page
    for place in 0, 77, 199:  # each row has its own picture
        points = of_curve(data_of(page)["points"], place)
        np.testing.assert_allclose(points["y"], y[rows[place]], rtol=1e-4)


def test_long_curves_are_thinned_and_then_fewer_are_held(monkeypatch):
    monkeypatch.setattr(explorer, "MOST_POINTS", 7)
    monkeypatch.setattr(report, "_MOST_POINTS", 1000)
    gathered = Report(band=None)
    gathered.add(jaxfit.fit(models.line, X, np.random.default_rng(0).normal(X, 1, (200, 20))))
    data = data_of(gathered.html())
    assert 980 < data["points"]["offsets"][-1] + data["lines"]["offsets"][-1] <= 1000
    np.testing.assert_allclose(of_curve(data["points"], 0)["x"], X[::3], rtol=1e-4)


def test_a_thinned_line_keeps_a_narrow_peak_at_a_late_date_in_tiny_units():
    def flare(t, height):
        return height * 1e-40 / (1 + ((t - 2460001) / 0.05) ** 2)

    t = 2460000 + X
    gathered = Report()
    gathered.add(jaxfit.fit(flare, t, flare(t, 3), 1e-42, p0=[1]))
    data = data_of(gathered.html())
    line, fine = of_curve(data["lines"], 0), np.linspace(t[0], t[-1], 2000)
    assert len(line["x"]) < 80
    np.testing.assert_allclose(np.interp(fine, line["x"], line["y"]), flare(fine, 3), atol=3e-42)
    np.testing.assert_allclose(of_curve(data["points"], 0)["x"] - 2460000, X, atol=1e-5)


def test_what_hits_and_plates_need():
    with pytest.raises(ValueError, match="min_effect needs an fdr"):
        Report(min_effect=0.2)
    with pytest.raises(ValueError, match="lacks n_blank, control, blank"):
        Report().add_plates({"n_control": [2], "z_prime": [0.5]})
