"""Periodograms against astropy's, and searches against the periods that were put in."""

import pickle

import numpy as np
import pytest
from astropy import units
from astropy.timeseries import LombScargle
from numpy.testing import assert_allclose, assert_array_equal

import jaxfit
from benchmarks import periods
from jaxfit import FitResult, FitWarning, Status, models
from jaxfit.batch.periods import searched_power

pytestmark = pytest.mark.slow

RANGE = 1, 10
TIME = np.sort(np.random.default_rng(0).uniform(0, 300, 60))
NOISE = np.random.default_rng(1).normal(0, 0.03, (40, 60))
WAVE = np.sin(2 * np.pi * TIME / 3.3)


def search(y, t=TIME, sigma=0.03, bounds=RANGE, **options):
    """Every search here has one model, and so one set of programs."""
    return jaxfit.fit(models.fourier(4), t, y, sigma, bounds={"period": bounds}, **options)


def least_chi2(t, y, sigma, period, harmonics):
    phase = 2 * np.pi * np.outer(t - t[0], np.arange(1, harmonics + 1)) / period
    design = np.c_[np.ones(len(t)), np.cos(phase), np.sin(phase)] / np.reshape(sigma, (-1, 1))
    return np.linalg.lstsq(design, y / sigma)[1][0]


@pytest.mark.parametrize("points", [50, 900])  # by matrix products, and by FFT
def test_the_power_is_astropys_for_nightly_julian_dates_and_unequal_weights(points):
    random = np.random.default_rng(2)
    t = 2_458_000 + random.integers(0, 800, points) + random.normal(0, 0.003, points)
    y, sigma = random.normal(15 + np.sin(9 * t), 0.3), np.full((4, points), 0.3)
    sigma[1] = 10 ** random.uniform(-3, 1, points)
    sigma[2, 0] = sigma[3, :2] = 3e-4
    found = jaxfit.periodogram(t, np.tile(y, (4, 1)), sigma, periods=(0.2, 1e4))
    assert_allclose(found.period[[-1, 0]], [0.2, 1e4])
    assert_allclose(np.diff(found.frequency), 1 / (5 * np.ptp(t)), rtol=1e-3)
    # All that are near a whole number of cycles a day, where the phases nearly coincide.
    some = (abs((found.frequency + 0.5) % 1 - 0.5) < 0.005) | (found.frequency * 1e3 % 1 < 0.02)
    for power, errors in zip(found.power, sigma, strict=True):
        expected = LombScargle(t, y, errors).power(found.frequency[some], method="slow")
        assert_allclose(power[some], expected, atol=1e-4)


def test_at_nyquists_frequency_the_cosine_alone_explains_anything():
    t, y = np.arange(60.0), NOISE[0]
    power = jaxfit.periodogram(t, y, periods=(1, 2)).power
    assert_allclose(power[[0, -1]], [np.corrcoef(y, (-1) ** t)[0, 1] ** 2, 0], atol=1e-6)


def test_bad_curves_leave_the_other_periodograms_alone():
    good = WAVE + NOISE[0]
    gappy = np.where(np.arange(60) % 3, good, np.nan)
    y = [good, gappy, good[:3], np.r_[good[1:], np.inf], np.ones(60)]
    with pytest.warns(FitWarning, match="3 of 5 .* Curve 3 has an infinite value"):
        found = jaxfit.periodogram([TIME[: len(each)] for each in y], y, periods=RANGE)
    causes = [Status.TOO_FEW_POINTS, Status.BAD_DATA, Status.UNDETERMINED]
    assert list(found.status[2:]) == causes
    assert_allclose(found.best_period, [3.3, 3.3, np.nan, np.nan, np.nan], rtol=2e-3)
    expected = LombScargle(TIME[gappy == gappy], gappy[gappy == gappy])
    assert_allclose(found[1].power, expected.power(found.frequency, method="slow"), atol=1e-4)


def test_periods_are_converted_to_the_unit_of_the_times():
    dates = np.datetime64("2020") + (TIME * 86400).astype("m8[s]")
    found = jaxfit.periodogram(dates, WAVE * units.Jy, periods=[24, 240] * units.hour)
    assert_allclose([*found.period[[-1, 0]], found.best_period], [1, 10, 3.3], rtol=2e-3)


@pytest.mark.parametrize(
    ("bounds", "message"), [((0, 5), "0 < low|above zero"), ((1e-9, 5), "limit.*134,217,728")]
)
def test_a_range_that_cannot_be_scanned_is_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        jaxfit.periodogram(TIME, WAVE, periods=bounds)
    with pytest.raises(ValueError, match=message):
        search(WAVE, bounds=bounds)


def test_only_fit_searches():
    with pytest.raises(ValueError, match="needs its period"):
        jaxfit.fit_mixture(models.fourier(4), TIME, WAVE, 0.03, bounds={"period": RANGE})


@pytest.mark.parametrize("shape", ["sawtooth", "sinusoid", "contact", "detached"])
def test_each_shape_gets_its_own_period_and_not_half_or_twice_it(shape, quiet):
    random = np.random.default_rng(3)

    def draw(low, high):
        return random.uniform(low, high, (40, 1))

    true = draw(1.1, 4.9)  # half of some is out of range, and twice each is within it
    y = getattr(periods, shape)((TIME / true + draw(0, 1)) % 1, draw) + NOISE
    result = search(y)
    right = abs(1 / result.params["period"] - 1 / true[:, 0]) * np.ptp(TIME) < 0.2
    assert right.sum() >= 38
    assert result.ok.sum() >= 36
    assert (result.ok & ~right).sum() <= 1


def test_the_rival_is_worse_by_what_least_squares_says():
    y = 0.06 * WAVE + NOISE[0]
    result = search(y)
    best, second = (
        least_chi2(TIME, y, 0.03, period, 4)
        for period in (result.params["period"], result.period_rival)
    )
    assert_allclose(result.rival_delta_chi2, (second - best) / (best / result.dof), rtol=0.25)
    assert "false-alarm" in result.summary()


def test_the_false_alarm_probability_is_near_baluevs(quiet):
    y = 0.03 * WAVE + NOISE[:8]
    peers = [LombScargle(TIME, each, 0.03) for each in y]
    peaks = [peer.power(np.linspace(0.1, 1, 9000), method="cython").max() for peer in peers]
    grid = {"minimum_frequency": 0.1, "maximum_frequency": 1}
    expected = [p.false_alarm_probability(z, **grid) for p, z in zip(peers, peaks, strict=True)]
    # Three numbers of harmonics are tried, over twice the range.
    ratio = np.median(search(y).false_alarm / expected)
    assert 3 < ratio < 12


def test_noise_has_no_period():
    with pytest.warns(FitWarning, match="40 of 40 .* false-alarm probability"):
        search(NOISE)


def test_an_exact_alias_is_a_close_rival_unless_the_bounds_exclude_it():
    t = np.arange(60.0)
    y = np.sin(2 * np.pi * t / 3.3) + NOISE[0]
    assert search(y, t, bounds=(2, 10)).ok
    with pytest.warns(FitWarning, match="its rival .* fits"):
        result = search(y, t, bounds=(1.1, 10))
    assert_allclose(1 / result.params["period"] + 1 / result.period_rival, 1, rtol=1e-3)
    assert result.rival_delta_chi2 < 0.1


def test_the_alias_of_a_slow_variation_is_not_ok():
    nights = np.round(TIME) + NOISE[1]
    with pytest.warns(FitWarning, match="outside of the bounds"):
        result = search(np.sin(2 * np.pi * nights / 40) + NOISE[0], nights, bounds=(0.3, 2))
    assert_allclose(result.period_rival, 40, rtol=0.01)


def test_a_period_on_a_bound_is_not_ok():
    with pytest.warns(FitWarning, match="on a bound"):
        search(WAVE + NOISE[0], bounds=(3.305, 5))


def test_bands_too_sparse_alone_find_the_period_together(quiet):
    t, y = TIME.reshape(12, 5).T, (WAVE + 8 * NOISE[0]).reshape(12, 5).T
    y = y * np.c_[1:6] + np.c_[10:15]
    assert not search(y, t, 1.0).ok.any()
    result = search([*y, y[0, :3]], [*t, t[0, :3]], 1.0, shared="period")
    assert list(result.status) == [Status.CONVERGED] * 5 + [Status.TOO_FEW_POINTS]
    assert_allclose(result.params["period"][:5], 3.3, rtol=2e-3)
    frequency, power = searched_power(result._fits.job, 0)
    assert_allclose(1 / frequency[power.argmax()], 3.3, rtol=2e-3)


def test_wild_points_do_not_hide_the_period(quiet):
    y = WAVE + NOISE[:10]
    y[:, [7, 30]] = 99, -40
    assert_allclose(search(y, clip=jaxfit.Clip(5, "robust")).params["period"], 3.3, rtol=1e-3)


def test_an_answer_does_not_depend_on_its_neighbours_and_survives_with_the_result(quiet):
    t, y = np.tile(TIME, (5, 1)), WAVE + NOISE[:5]
    t[1] *= 2
    t[2, 0], y[3, 5], y[4] = -1e9, np.inf, np.nan
    result, alone = search(y, t), search(y[0])
    assert list(result.status) == [0, 0, Status.BAD_DATA, Status.BAD_DATA, Status.TOO_FEW_POINTS]
    assert "frequencies" in result[2].summary()
    parts = [result[1:].without_data(), result[:1].without_data()]
    table = pickle.loads(pickle.dumps(FitResult.concatenate(parts))).to_pandas()
    for name in "period_rival", "rival_delta_chi2", "false_alarm":
        assert_allclose(getattr(result, name)[0], getattr(alone, name), rtol=1e-6)
        assert_array_equal(table[name], np.roll(getattr(result, name), -1))


def test_a_start_is_refined_and_not_searched():
    result = search(WAVE + NOISE[0], p0={"period": 6.6})
    assert_allclose(result.params["period"], 6.6, rtol=1e-3)
    assert not hasattr(result, "period_rival")
    assert "period_rival" not in result.to_pandas()


def test_the_published_periods_of_rr_lyrae_stars_are_found_or_bettered(reference_data, quiet):
    points = periods.read_stars(reference_data)
    stars = periods.outcomes(points)
    assert stars["right"].sum() >= 457
    for star, found in stars[stars["ok"] & ~stars["right"]].iterrows():
        chi2 = np.zeros(2)
        for _, band in points[points["star"] == star].groupby("band"):
            data = band["mjd"].to_numpy(), band["mag"], np.hypot(band["mag_err"].to_numpy(), 0.03)
            chi2 += [least_chi2(*data, period, 4) for period in found[["period", "true"]]]
        assert chi2[0] < chi2[1]
