from io import BytesIO

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from astropy.timeseries import LombScargle
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxfit
from jaxfit import models
from jaxfit.plot import plot_periodograms
from tests import hogg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]


def artist(axes, label):
    [found] = [a for a in (*axes.lines, *axes.containers) if a.get_label() == label]
    return getattr(found, "lines", [found])[0]


def drawn(axes, label):
    return artist(axes, label).get_data()


def points_down(axes, label):
    return artist(axes, label).get_marker().vertices[:, 1].min() < 0


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def curves_by_label(axes):
    """The line that has each series' colour."""
    lines = {line.get_color(): line for line in axes.lines if line.get_linestyle() != "None"}
    return {c.get_label(): lines[c.lines[0].get_color()].get_data() for c in axes.containers}


def test_data_fit_band_clipped_points_and_residuals():
    main, below = jaxfit.fit(models.line, hogg.x, hogg.y, hogg.sigma_y, clip=7).plot(level=0.9).axes
    kept = ~np.isin(np.arange(1, 21), [3, 4])
    assert_allclose(drawn(main, "data"), [hogg.x[kept], hogg.y[kept]])
    assert_allclose(drawn(main, "clipped"), [hogg.x[~kept], hogg.y[~kept]])
    x, y = drawn(main, "fit")
    assert_allclose(y, 64.50183 + 2.018589 * x, 1e-6)
    residuals = (hogg.y - 64.50183 - 2.018589 * hogg.x) / hogg.sigma_y
    assert_allclose(below.lines[1].get_ydata(), residuals[kept], atol=1e-4)

    model = sm.WLS(hogg.y[kept], sm.add_constant(hogg.x[kept]), hogg.sigma_y[kept] ** -2)
    expected = (
        model.fit(cov_type="fixed scale", use_t=False).get_prediction([1, 47]).conf_int(alpha=0.1)
    )
    [band] = [c for c in main.collections if c.get_label() == "90% confidence"]
    outline = band.get_paths()[0].vertices
    assert_allclose(np.unique(outline[outline[:, 0] == 47, 1]), expected[0], 1e-6)


def test_a_wild_point_does_not_flatten_the_picture():
    y = np.where(np.arange(20) == 7, 1e6, 34 + 2.2 * hogg.x)
    main = jaxfit.fit(models.line, hogg.x, y, hogg.sigma_y, clip=7).plot(invert_y=True).axes[0]
    assert 1000 > main.get_ylim()[0] > main.get_ylim()[1]
    assert_allclose(drawn(main, "clipped, off scale"), [[hogg.x[7]], [main.get_ylim()[0]]])


@pytest.mark.parametrize("invert_y", [False, True])
def test_limits_are_arrows_and_a_far_one_does_not_flatten_the_picture(invert_y):
    x, sigma = hogg.x[4:], hogg.sigma_y[4:]
    y = np.r_[1e6, hogg.y[5:]]
    side = np.r_[1, 1, 1, -1, np.zeros(12)]
    result = jaxfit.fit(models.line, x, y, sigma, upper_limit=side > 0, lower_limit=side < 0)
    figure = result.plot(invert_y=invert_y)
    main, below = figure.axes

    def z(line):
        return (y - line[0] - line[1] * x) / sigma

    def cost(line):
        return np.where(side, -2 * stats.norm.logcdf(side * z(line)), z(line) ** 2).sum()

    best = optimize.minimize(cost, [30, 2], method="Nelder-Mead", tol=1e-9).x
    assert_allclose(drawn(main, "data"), [x[4:], y[4:]])
    assert len(main.containers[0].lines[2][0].get_segments()) == 12  # no error bar on a limit
    assert max(main.get_ylim()) < 1000
    for axes, values in (main, y), (below, z(best)):
        assert_allclose(drawn(axes, "upper limit"), [x[1:3], values[1:3]], atol=1e-3)
        assert_allclose(drawn(axes, "lower limit"), [x[3:4], values[3:4]], atol=1e-3)
        assert_allclose(drawn(axes, "upper limit, off scale"), [x[:1], [max(axes.get_ylim())]])
        assert points_down(axes, "upper limit") != invert_y == points_down(axes, "lower limit")
    limits = ["lower limit", "upper limit", "upper limit, off scale"]
    assert legend_of(figure) == ["data", "fit", "95% confidence", *limits]
    assert "12 points\n4 limits" in figure.legends[0].get_title().get_text()


def test_a_gallery_has_room_for_the_limits_that_tell():
    x, y = hogg.x[4:], np.tile(1000 + hogg.y[4:] / 100, (2, 1))
    y[0, 0], y[1, -1] = 0, 1e6
    upper = np.array([np.arange(16) == 0, np.ones(16, bool)])
    result = jaxfit.fit(models.line, x, y, 10, upper_limit=upper, lower_limit=0 * upper > 0)
    figure = result.plot(residuals=False)
    low, only = figure.axes
    assert low.get_ylim()[0] < 0
    assert 990 < only.get_ylim()[0] < only.get_ylim()[1] < 1010
    assert {"upper limit", "upper limit, off scale"} <= set(legend_of(figure))


def test_priors_and_ties_are_noted_and_need_no_degree_of_freedom():
    from numpyro import distributions

    priors, tied = (
        {"c0": distributions.Normal(0, 1), "c1": distributions.Normal(0, 1)},
        {"c2": "2 * c1"},
    )
    result = jaxfit.fit(models.polynomial(2), [0], [2], 1, priors=priors, tied=tied)
    lines = result.plot().legends[0].get_title().get_text().splitlines()
    # Halfway between the prior and the one point, with half of their variance.
    assert {"1 point", "χ² 1", "c0 = 1.00 ± 0.71 (with prior)"} <= set(lines)
    assert any(line.endswith("± 2.0 (tied)") for line in lines)


def test_a_predictor_with_few_values_gives_a_curve_for_each():
    def plane(x, a, b, c):
        return a + b * x[1] + c * x[0]

    level = np.tile([10, 2.5], 10)
    y = hogg.y + 20 * level
    expected = sm.OLS(y, sm.add_constant(np.c_[hogg.x, level])).fit()
    figure = jaxfit.fit(plane, (level, hogg.x), y, p0=[0, 1, 1]).plot()
    main, below = figure.axes
    assert legend_of(figure) == ["x[0] = 2.5", "x[0] = 10", "95% confidence"]
    assert below.get_xlabel() == "x[1]"
    for value, band in zip(
        (2.5, 10), main.findobj(lambda a: a.get_label() == "95% confidence"), strict=True
    ):
        label = f"x[0] = {value}"
        assert_allclose(drawn(main, label), [hogg.x[level == value], y[level == value]])
        x, line = curves_by_label(main)[label]
        assert len(x) > 100
        assert_allclose(line, expected.params @ [0 * x + 1, x, 0 * x + value], 1e-6)
        outline = band.get_paths()[0].vertices
        ends = expected.get_prediction([1, 47, value]).conf_int()[0]
        assert_allclose(np.unique(outline[outline[:, 0] == 47, 1]), ends, 1e-6)

    # Powers of a replicated x have few values too, but none of them has a curve.
    x = np.repeat([-2.0, -1, 1, 2], 5)
    figure = jaxfit.fit(plane, (x, x**2), hogg.y, p0=[0, 1, 1]).plot()
    assert figure.axes[1].get_xlabel() == "fitted value"


def test_a_text_predictor_has_the_same_colour_in_every_picture():
    def offset_line(x, a, b, c):
        t, band = x
        return a + b * t + c * (band == "g")

    odd = r"_$\nonsense$"
    band = np.array(["g", odd] * 5 + ["g"] * 9 + ["r"])
    table = {"id": np.repeat([1, 2], 10), "mjd": hogg.x, "band": band}
    table["y"] = 2 * hogg.x + 50 * (band == "g")
    columns = {"x": ["mjd", "band"], "y": "y", "by": "id"}
    result = jaxfit.fit_table(offset_line, table, **columns, p0=[0, 1, 1])
    gallery = result.plot(residuals=False, band=None)
    gallery.savefig(BytesIO())
    first, second = gallery.axes
    assert legend_of(gallery) == [odd, "g", "r"]
    assert gallery.get_supxlabel() == "mjd"
    assert artist(first, "g").get_color() == artist(second, "g").get_color()
    assert artist(first, odd).get_color() != artist(second, "r").get_color()
    for label, offset in ("g", 50), ("r", 0):
        x, line = curves_by_label(second)[label]
        assert_allclose(line, 2 * x + offset, 1e-6)
    axes = pyplot.figure().add_subplot()
    result[1].plot(ax=axes, band=None)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["g", "r"]


def test_a_complex_curve_shows_its_two_parts():
    x = np.linspace(0, 1, 10)
    result = jaxfit.fit(lambda x, a: a * (x + 2j * x**2), x, 3 * (x + 2j * x**2), 0.1, p0=[1])
    main = result.plot(band=None).axes[0]
    assert_allclose(drawn(main, "imaginary"), [x, 6 * x**2])
    grid, real = curves_by_label(main)["real"]
    assert_allclose(real, 3 * grid)


def test_a_periodogram_keeps_a_peak_that_is_one_frequency_wide():
    frequency, power = np.linspace(1, 5, 100_001), np.full((2, 100_001), 0.1)
    power[0, 25_000], power[1] = 0.9, np.nan
    options = {"ax": None, "limit": 12, "columns": 4}
    [axes] = plot_periodograms(frequency, power, curves=0, **options).axes
    period, height = axes.lines[0].get_data()
    assert len(period) < 4000 and axes.get_xscale() == "log"
    assert_allclose([period[height.argmax()], height.max()], [0.5, 0.9])
    assert_allclose(drawn(axes, "highest peak at 0.5")[0], 0.5)
    gallery = plot_periodograms(frequency, power, curves=None, **options)
    gallery.savefig(BytesIO())
    remarks = [axes.texts[0].get_text() for axes in gallery.axes]
    assert remarks == ["highest peak at 0.5", "no periodogram"]


def test_a_search_shows_the_folded_curve_beside_its_periodogram():
    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, 100, (2, 40)))
    y = random.normal(np.sin(2 * np.pi * t / 0.57), 0.03)
    options = {"bounds": {"period": (0.2, 1.2)}, "shared": ["period"]}
    result = jaxfit.fit(models.fourier(2), t, y, 0.03, **options)

    figure = result[0].plot(band=None)
    figure.savefig(BytesIO())
    _, below, power = figure.axes
    assert (below.get_xlabel(), power.get_xlabel()) == ("phase", "period")
    period, height = power.lines[0].get_data()
    assert_allclose(
        height, LombScargle(t[0], y[0], 0.03).power(1 / period, method="slow"), atol=1e-3
    )
    won, rival = (text.get_text() for text in power.get_legend().get_texts())
    assert_allclose(drawn(power, won)[0], 0.57, 1e-4)
    assert_allclose(drawn(power, rival)[0], result.period_rival[0])
    assert "rival period" in figure.legends[0].get_title().get_text()

    *bands, joint = result.plot(residuals=False, band=None).axes
    assert joint.get_title("left") == "power against period"
    peaks = [x[line.argmax()] for x, line in (drawn(axes, "fit") for axes in bands)]
    assert_allclose(*peaks, atol=0.02)  # though each band has an epoch of its own


def test_a_log_axis_shows_the_zero_dose():
    dose = np.r_[0, 0, np.geomspace(1e-9, 1e-5, 22)]
    y = np.random.default_rng(0).normal(1 / (1 + dose / 1e-7), 0.03)
    result = jaxfit.fit(models.hill, dose, y)
    figure = result.plot()
    figure.savefig(BytesIO())
    main = figure.axes[0]
    left, zero, *rest, right = main.transData.transform(
        [(x, 0) for x in (main.get_xlim()[0], 0, 1e-9, 1e-7, 1e-5, main.get_xlim()[1])]
    )[:, 0]
    assert left < zero < rest[0] - 20 and rest[2] < right
    assert_allclose(rest[1] - rest[0], rest[2] - rest[1])
    assert 0 in main.get_xticks()
    assert result.plot(xscale="linear").axes[0].get_xscale() == "linear"


def test_folding_on_given_axes():
    axes = pyplot.figure().add_subplot()
    assert jaxfit.fit(models.line, hogg.x, hogg.y).plot(fold=10, ax=axes) is axes.figure
    assert_allclose(drawn(axes, "data")[0], (hogg.x - 47) / 10 % 1)
    assert axes.get_xlabel() == "phase"


def test_folding_by_the_parameter_with_a_prediction_band():
    result = jaxfit.fit(models.line, hogg.x, hogg.y).derive(period=lambda x_min: x_min)
    main = result.plot(fold=True, band="prediction").axes[0]
    assert_allclose(drawn(main, "data")[0], (hogg.x - 47) / 47 % 1)
    [band] = [c for c in main.collections if c.get_label() == "95% prediction"]
    outline = band.get_paths()[0].vertices
    expected = sm.OLS(hogg.y, sm.add_constant(hogg.x)).fit().get_prediction([1, 47]).conf_int(True)
    assert_allclose(np.unique(outline[outline[:, 0] < 2e-6, 1]), expected[0], 1e-5)


def test_several_predictors_are_shown_against_the_fitted_value():
    design, y = sm.add_constant(hogg.x / 100), hogg.y // 10
    offset = np.log(hogg.sigma_y / 30) / 10
    result = jaxfit.fit_linear(design, y, family="poisson", offset=offset, p0=[3, 1])
    expected = sm.GLM(y, design, sm.families.Poisson(), offset=offset).fit()
    main, below = result.plot().axes
    assert below.get_xlabel() == "fitted value"  # an offset is a second predictor
    assert_allclose(drawn(main, "data")[0], expected.mu, 1e-5)
    assert_allclose(below.lines[1].get_ydata(), expected.resid_deviance, atol=1e-4)


def test_a_gallery_shows_failures_and_keeps_ids_as_text():
    ids = [r"$\nonsense$", "1E5", "a_b"]
    table = {"id": np.repeat(ids, [10, 9, 1]), "x": hogg.x, "y": hogg.y}
    result = jaxfit.fit_table(models.line, table, x="x", y="y", by="id")
    figure = result.plot(residuals=False)
    figure.savefig(BytesIO())
    assert [axes.get_title("left") for axes in figure.axes] == ids
    assert figure.axes[2].texts[0].get_text() == "too_few_points: 1 point"
    column = result.plot(limit=2, columns=1)
    assert column.get_suptitle() == "line: the first 2 of 3 curves"
    assert column.axes[0].get_position().x0 == column.axes[2].get_position().x0
    result[0].plot().savefig(BytesIO())


def test_a_design_column_is_text_and_a_label_that_was_asked_for_may_be_mathtext():
    design = pd.DataFrame({"one": 1, r"$\cost$": hogg.x})
    result = jaxfit.fit_linear(design, [hogg.y, hogg.y], family="gamma", p0=[0.003, 0])
    gallery, single = result.plot(band=None), result[0].plot(band=None)
    for figure in gallery, single:
        figure.draw_without_rendering()
    assert gallery.get_supxlabel() == single.axes[1].get_xlabel() == r"$\cost$"
    labelled = result[0].plot(band=None, xlabel=r"$\mu$M", ylabel="flux")
    assert labelled.axes[1].xaxis.label.get_parse_math()
    assert labelled.axes[0].get_ylabel() == "flux"


def test_estimates_show_the_digits_that_their_errors_warrant():
    figure = jaxfit.fit(models.line, hogg.x[4:], 100 * hogg.y[4:], 100 * hogg.sigma_y[4:]).plot()
    lines = figure.legends[0].get_title().get_text().splitlines()
    assert {"intercept = 3400 ± 1800", "slope = 224 ± 11"} <= set(lines)
    figure = jaxfit.fit(models.line, [-1, 1], [1.5, 2.5], 0.1 * 2**0.5).plot()
    assert "intercept = 2.00 ± 0.10" in figure.legends[0].get_title().get_text()


def test_chosen_curves_keep_their_numbers():
    y = hogg.y + np.arange(6).reshape(2, 3, 1)
    figure = jaxfit.fit(models.line, hogg.x, y).plot(curves=np.s_[1, :0:-1], residuals=False)
    assert [axes.get_title("left") for axes in figure.axes] == ["curve 1, 2", "curve 1, 1"]
    assert_allclose(drawn(figure.axes[0], "data")[1], hogg.y + 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colums": 2}, "Did you mean 'columns'"),
        ({"band": "both"}, "Unknown kind of band"),
        ({"fold": True}, "needs a parameter called period"),
        ({"xscale": "log"}, "negative x"),
        ({"limit": 0}, "positive whole number"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfit.fit(models.line, hogg.x - 100, hogg.y).plot(**options)
