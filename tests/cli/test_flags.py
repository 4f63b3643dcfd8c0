"""What each flag does to the fits, against NumPy, SciPy and statsmodels.

Compiling takes most of the time, so nearly every case is a straight line through twelve points.
"""

import re
import shlex
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxfit.catalog.fitting import TableFit
from jaxfit.cli import main
from jaxfit.cli.arguments import make_parser
from tests import hogg

pytestmark = pytest.mark.slow

XY = "--model line --x x --y y"
LINE = f"line.csv {XY}"
WEIGHTED = f"{LINE} --sigma dy"
WAVE = "wave.csv --model 'sin(w * x)' --x x --y y"

random = np.random.default_rng(0)
x, dy = np.arange(1.0, 13), random.uniform(0.2, 0.6, 12)
y = random.normal(1 + 2 * x, 2 * dy)  # twice the stated errors, which leaves room for a scatter
wave = random.normal(np.sin(0.9 * x), 0.2)
covariance = np.outer(dy, dy) * 0.6 ** abs(x - x[:, None])


def save(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


@pytest.fixture(autouse=True)
def tables(scratch_folder):
    save("line.csv", x=x, y=y, dy=dy, dx=0.3, early=x < 3, depth=y + 0.5)
    save("wave.csv", x=x, y=wave)
    save("hogg.csv", x=hogg.x, y=hogg.y, dy=hogg.sigma_y)


@pytest.fixture
def batches(monkeypatch):
    """The result of each batch that is fitted."""
    results, fit = [], TableFit.fit
    monkeypatch.setattr(TableFit, "fit", lambda *args: results.append(fit(*args)) or results[-1])
    return results


def line_of(table):
    return table[["intercept", "slope"]].to_numpy().squeeze()


def regression(x, y, sigma=1.0):
    return np.polyfit(x, y, 1, w=np.ones(len(x)) / sigma)[::-1]


def minimum(cost, *start):
    settings = {"method": "Nelder-Mead", "options": {"xatol": 1e-9, "fatol": 1e-12}}
    return optimize.minimize(lambda values: cost(*values), start, **settings).x


def test_every_flag_is_in_a_test():
    parser = make_parser()
    [commands] = [action.choices for action in parser._actions if action.dest == "command"]
    actions = [action for each in (parser, *commands.values()) for action in each._actions]
    flags = {flag for action in actions for flag in action.option_strings}
    tests = Path(__file__).parents[1].rglob("test_*.py")
    text = " ".join(path.read_text(encoding="utf-8") for path in tests)
    assert not flags - {*re.findall(r"""(?<=[\s"'])--?[a-z][\w-]*""", text)}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("--version", version("jaxfit-engine")), ("-h", "models"), ("fit --help", "outlier mixture")],
)
def test_the_command_describes_itself(capsys, arguments, text):
    with pytest.raises(SystemExit, match="0"):
        main(arguments.split())
    assert text in capsys.readouterr().out


# The data


def test_sigma_weights_the_points_and_sets_the_errors(fits):
    values, unscaled = np.polyfit(x, y, 1, w=1 / dy, cov="unscaled")
    scaled = np.polyfit(x, y, 1, w=1 / dy, cov=True)[1]
    for flag, cov in (
        ("", unscaled),
        ("--absolute-sigma", unscaled),
        ("--no-absolute-sigma", scaled),
    ):
        found = fits(f"{WEIGHTED} {flag}")
        assert_allclose([found.slope[0], found.slope_err[0]], [values[0], cov[0, 0] ** 0.5])


def test_where_leaves_points_out(fits):
    kept = (x > 3) & (x != 7)
    found = fits(f"{LINE} --where 'x > 3 and x != 7'")
    assert_allclose(line_of(found), regression(x[kept], y[kept]))


def test_logarithms_and_magnitudes_are_undone(fits):
    save("logs.csv", x=np.log10(x), y=20 - 2.5 * np.log10(y), dy=2.5 / np.log(10) * dy / y)
    found = fits(f"logs.csv {XY} --sigma dy --log-x --from-mag 20")
    assert_allclose(line_of(found), regression(x, y, dy))
    assert_allclose(found.chi2, np.sum(((y - np.polyval(line_of(found)[::-1], x)) / dy) ** 2))


def test_a_wide_table_has_x_in_its_header(fits):
    pd.DataFrame([y, wave], ["a", "b"], x).to_csv("wide.csv", index_label="name")
    found = fits("wide.csv --model line --wide")
    assert found.name.tolist() == ["a", "b"]
    assert_allclose(line_of(found), [regression(x, y), regression(x, wave)])


@pytest.mark.parametrize(
    ("flags", "text", "slope"),
    [
        ("--delimiter :", b"x:y\n0:1\n1:3\n2:5\n", 2),
        ("--encoding cp1252", "x,y,unit\n0,1,µM\n1,3,µM\n2,5,µM\n".encode("cp1252"), 2),
        ("--missing -99", b"x,y\n0,1\n1,3\n2,5\n3,-99\n", 2),
        ("--decimal-comma", b"x\ty\n0\t1,100\n1\t1,300\n2\t1,500\n", 0.2),
        ("--no-decimal-comma", b"x\ty\n0\t1,100\n1\t1,300\n2\t1,500\n", 200),
    ],
)
def test_ambiguous_text(fits, flags, text, slope):
    Path("odd.txt").write_bytes(text)
    assert_allclose(fits(f"odd.txt {XY} {flags}").slope, slope)


def test_a_sheet_is_chosen(fits):
    with pd.ExcelWriter("book.xlsx") as book:
        for name, values in ("first", wave), ("second", y):
            pd.DataFrame({"x": x, "y": values}).to_excel(book, sheet_name=name, index=False)
    assert_allclose(line_of(fits(f"book.xlsx {XY} --sheet second")), regression(x, y))


# Plates and screens


def test_each_plate_is_normalised_to_its_own_controls(fits):
    share = np.r_[y / 30, 0.9, 1, 1.1, -0.05, 0, 0.05]
    plate = pd.DataFrame({"x": np.r_[x, [np.nan] * 6], "role": [*"d" * 12, *"cccbbb"]})
    plates = [plate.assign(plate=b, y=b + (c - b) * share) for b, c in [(10, 110), (50, 850)]]
    pd.concat(plates).to_csv("raw.csv", index=False)
    found = fits(
        f"""raw.csv {XY} --by plate --control "role = 'c'" --blank "role = 'b'" """
        "--normalize-within plate --plates plates.csv"
    )
    assert_allclose(line_of(found), [regression(x, y / 30)] * 2)
    z_prime = 1 - 3 * (0.1 + 0.05)
    quality = pd.read_csv("plates.csv")[["blank", "control", "z_prime"]]
    assert_allclose(quality, [[10, 110, z_prime], [50, 850, z_prime]])


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ("", "up down up flat"),
        ("--fdr 0.0001", "up down flat flat"),
        ("--min-effect 15", "up flat flat flat"),
    ],
)
def test_hits(fits, flags, calls):
    noise = y - np.polyval(np.polyfit(x, y, 1), x)
    curves = noise + np.outer([2, -1, 0.25, 0], x)
    save("screen.csv", id=np.repeat(range(4), 12), x=np.tile(x, 4), y=curves.ravel())
    found = fits(f"screen.csv {XY} --by id --hits {flags}")
    q = stats.false_discovery_control([stats.linregress(x, curve).pvalue for curve in curves])
    assert 0.0001 < q[2] < 0.05
    assert_allclose(found.q_flat, q, rtol=1e-5)
    assert found.call.tolist() == calls.split()


# Parameters


@pytest.mark.parametrize(
    "flags", ["--fix slope=1.5", "--fixed slope=1.5", "--bound slope=:1.5", "--bounds slope=0:1.5"]
)
def test_a_slope_is_held(fits, flags):
    assert_allclose(line_of(fits(f"{LINE} {flags}")), [np.mean(y - 1.5 * x), 1.5])


@pytest.mark.parametrize("flag", ["--tie", "--tied"])
def test_a_tie(fits, flag):
    slope = y @ (x + 3) / np.sum((x + 3) ** 2)
    assert_allclose(line_of(fits(f"{LINE} {flag} intercept=3*slope")), [3 * slope, slope])


def test_a_slope_is_shared_within_groups(fits):
    curves = np.array([y, wave, 2 * y, x])
    ids = {"id": np.repeat(range(4), 12), "group": np.repeat([*"aabb"], 12)}
    save("four.csv", **ids, x=np.tile(x, 4), y=curves.ravel())
    slopes = np.polyfit(x, curves.T, 1)[0]  # on one grid of x, a shared slope is their mean
    shared = f"four.csv {XY} --by id --shared slope"
    assert_allclose(fits(shared).slope, slopes.mean())
    within = fits(f"{shared} --share-within group")
    assert_allclose(within.slope, slopes.reshape(2, 2).mean(1).repeat(2))


# Whatever changes the cost


def squares(a, b):
    return ((y - a - b * x) / dy) ** 2


def with_prior(a, b):
    return squares(a, b).sum() + ((b - 1.9) / 0.02) ** 2


def with_limits(z):
    return lambda a, b: np.where(x < 3, -2 * stats.norm.logcdf(z(a + b * x)), squares(a, b)).sum()


def orthogonal(correlation):
    def cost(a, b):
        variance = dy**2 + (0.3 * b) ** 2 - 2 * b * correlation * 0.3 * dy
        return np.sum((y - a - b * x) ** 2 / variance)

    return cost


COSTS = {
    "--prior 'slope=normal(1.9,0.02)'": with_prior,
    "--priors 'slope=normal(1.9,0.02)'": with_prior,
    "--upper-limit early": with_limits(lambda line: (y - line) / dy),
    "--lower-limit 'x < 3'": with_limits(lambda line: (line - y) / dy),
    "--upper-limit early --limit-y depth": with_limits(lambda line: (y + 0.5 - line) / dy),
    "--upper-limit early --limit-sigma 2": with_limits(lambda line: (y - line) / 2),
    "--loss soft_l1": lambda a, b: np.sqrt(1 + squares(a, b)).sum(),
    "--loss soft_l1 --loss-scale 3": lambda a, b: np.sqrt(1 + squares(a, b) / 9).sum(),
    "--x-sigma dx": orthogonal(0),
    "--x-sigma dx --xy-corr 0.7": orthogonal(0.7),
}


@pytest.mark.parametrize("flags", COSTS)
def test_the_fit_minimises_the_cost_that_the_flags_describe(fits, flags):
    assert_allclose(line_of(fits(f"{WEIGHTED} {flags}")), minimum(COSTS[flags], 1, 2), atol=2e-5)


def test_scatter(fits):
    def cost(a, b, scatter):
        return -stats.norm.logpdf(y, a + b * x, np.hypot(dy, scatter)).sum()

    found = fits(f"{WEIGHTED} --scatter")
    assert_allclose([*line_of(found), found.scatter[0]], minimum(cost, 1, 2, 1), atol=2e-5)


@pytest.mark.parametrize("name", ["cov.npy", "cov.txt", "cov.csv"])
def test_correlated_errors(fits, name):
    np.save("cov.npy", covariance)
    np.savetxt("cov.txt", covariance)
    np.savetxt("cov.csv", covariance, delimiter=",", encoding="utf-8-sig")  # as Excel saves it
    expected = sm.GLS(y, sm.add_constant(x), covariance).fit().params
    assert_allclose(line_of(fits(f"{LINE} --y-cov {name}")), expected)


def test_a_generalised_linear_model(fits):
    dead, shift = np.round(y), dy - 0.4
    save("counts.csv", x=x, dead=dead, total=30, shift=shift)
    found = fits(
        "counts.csv --model linear --x x --y dead "
        "--family binomial --trials total --link probit --offset shift"
    )
    family = sm.families.Binomial(sm.families.links.Probit())
    expected = sm.GLM(np.c_[dead, 30 - dead], sm.add_constant(x), family, offset=shift).fit()
    assert_allclose([found.intercept[0], found.x[0]], expected.params, rtol=1e-5)


# Outliers


def clipped(fits, flags):
    """The points of Hogg's table that are dropped, and every point's distance in sigmas."""
    found = fits(f"hogg.csv {XY} --sigma dy {flags} --residuals points.csv")
    points = pd.read_csv("points.csv")
    kept = ~points.clipped.to_numpy()
    intercept, slope = regression(hogg.x[kept], hogg.y[kept], hogg.sigma_y[kept])
    assert_allclose(line_of(found), [intercept, slope])
    residuals = hogg.y - intercept - slope * hogg.x
    assert_allclose(points.residual, residuals)
    return ~kept, abs(residuals) / hogg.sigma_y


def test_a_clipped_point_comes_back_only_if_asked(fits):
    dropped, distance = clipped(fits, "--clip 5")
    assert distance[~dropped].max() < 5 and distance[dropped].min() < 5
    dropped, distance = clipped(fits, "--clip 5 --clip-readmit")
    assert dropped.tolist() == (distance >= 5).tolist()


def test_a_robust_scale_spares_points_that_all_scatter(fits):
    dropped, distance = clipped(fits, "--clip 5 --clip-scale robust")
    assert not dropped.any()
    assert 5 < distance.max() < 5 * np.median(distance) / stats.norm.ppf(0.75)


def test_rout_drops_a_wild_point(fits):
    save("wild.csv", x=x, y=y + 30 * (x == 5))
    found = fits(f"wild.csv {XY} --rout 0.01")
    assert_allclose(line_of(found), regression(x[x != 5], y[x != 5]))


MIXTURE = f"hogg.csv {XY} --sigma dy --mixture"


def test_the_mixture_finds_hoggs_line(fits):
    found = fits(f"{MIXTURE} --outliers --no-scatter --prior slope=0:10")
    assert_allclose(found.slope, 2.255, atol=0.04)  # the median, by integration on a grid
    assert "outlier_fraction" in found and "scatter" not in found


def test_without_outliers_the_posterior_is_that_of_least_squares(fits, batches):
    flags = f"{MIXTURE} --no-outliers --chains 2 --draws 300"
    first, again, other = (fits(f"{flags} --seed {seed}") for seed in (1, 1, 2))
    values, cov = np.polyfit(hogg.x, hogg.y, 1, w=1 / hogg.sigma_y, cov="unscaled")
    assert_allclose([first.slope[0], other.slope[0]], values[0], atol=0.3 * cov[0, 0] ** 0.5)
    assert first.slope[0] == again.slope[0] != other.slope[0]
    assert batches[0].samples["slope"].size == 2 * 300


# The solver, on a sine wave, whose cost has many minima


def wave_cost(w):
    return np.sum((wave - np.sin(w * x)) ** 2)


def test_a_start_leads_to_its_own_minimum_and_more_starts_to_the_lowest(fits):
    local, best = minimum(wave_cost, 1.55), minimum(wave_cost, 0.9)
    assert wave_cost(*local) > 5 * wave_cost(*best)
    flags = f"{WAVE} --bound w=0:3 --p0 w=1.55"
    assert_allclose(fits(flags).w, local, atol=1e-5)
    assert_allclose(fits(f"{flags} --starts 30").w, best, atol=1e-5)


def test_one_step_of_gauss_newton(fits):
    derivative, residuals = x * np.cos(0.8 * x), wave - np.sin(0.8 * x)
    found = fits(f"{WAVE} --p0 w=0.8 --method gauss-newton --max-iter 1")
    assert_allclose(found.w, 0.8 + derivative @ residuals / (derivative @ derivative))
    assert found.status[0] == "max_iterations"


def test_tol_is_in_standard_errors(fits):
    found = fits(f"{WAVE} --p0 w=0.8 --tol 1")
    assert 1e-4 < abs(found.w[0] - minimum(wave_cost, 0.9)[0]) / found.w_err[0] < 1


def test_single_precision(fits):
    error = abs(fits(f"{LINE} --dtype float32").slope[0] - regression(x, y)[1])
    assert 1e-10 < error < 1e-5


# The output


def test_an_inverse_has_the_error_of_the_delta_method(fits):
    (slope, intercept), cov = np.polyfit(x, y, 1, cov=True)
    at = (10 - intercept) / slope
    found = fits(f"{LINE} --invert 10")
    assert_allclose(found.x_at_10, at, rtol=1e-6)
    assert_allclose(found.x_at_10_err, np.sqrt([at, 1] @ cov @ [at, 1]) / slope, rtol=1e-6)


def test_a_second_model_is_preferred_by_an_f_test_at_the_level(fits):
    line, parabola = (sm.OLS(y, np.vander(x, count)).fit() for count in (2, 3))
    p = parabola.compare_f_test(line)[1]
    for alpha, preferred in (0.9 * p, "line"), (1.1 * p, "polynomial"):
        found = fits(f"{LINE} --versus polynomial:2 --level {1 - alpha}")
        assert_allclose([found.versus_chi2[0], found.p_compare[0]], [parabola.ssr, p])
        assert found.preferred[0].startswith(preferred)


# Large catalogs

THREE = f"three.csv {XY} --by id --batch-points 12"


@pytest.fixture
def three():
    save("three.csv", id=np.repeat(range(3), 12), x=np.tile(x, 3), y=np.outer([1, 2, 3], y).ravel())
    return np.outer([1, 2, 3], regression(x, y))


def test_a_stopped_run_is_resumed_after_its_last_batch(three, batches, monkeypatch):
    command, fit = shlex.split(f"fit {THREE} --output fits.csv"), TableFit.fit

    def interrupted(*args):
        if len(batches) == 2:
            raise KeyboardInterrupt
        return fit(*args)

    monkeypatch.setattr(TableFit, "fit", interrupted)
    assert main(command) == 130
    monkeypatch.setattr(TableFit, "fit", fit)
    assert main([*command, "--resume"]) == 0
    assert [batch.keys["id"].to_pylist() for batch in batches] == [["0"], ["1"], ["2"]]
    assert_allclose(line_of(pd.read_csv("fits.csv")), three)


@pytest.mark.parametrize(("flag", "terminal"), [("--progress", False), ("--no-progress", True)])
def test_progress_is_shown_as_asked(three, capsys, monkeypatch, flag, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    assert main(shlex.split(f"fit {THREE} {flag}")) == 0
    assert ("3/3" in capsys.readouterr().err) != terminal
