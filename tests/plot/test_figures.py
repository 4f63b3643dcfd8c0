from io import BytesIO

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from numpy.testing import assert_allclose

import jaxfit
from jaxfit import models
from tests import hogg

pytestmark = pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")


def drawn(axes, label):
    [artist] = [a for a in (*axes.lines, *axes.containers) if a.get_label() == label]
    return getattr(artist, "lines", [artist])[0].get_data()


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
    result = jaxfit.fit_linear(design, y, family="poisson", offset=0 * y, p0=[3, 1])
    expected = sm.GLM(y, design, sm.families.Poisson()).fit()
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
