"""Formulas as models, and parameters that are tied to others."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxfit
from jaxfit import models
from jaxfit.batch.source import Source
from jaxfit.models.base import as_model
from jaxfit.models.formula import FUNCTIONS, formula_model
from jaxfit.models.ties import tie

X = np.array([0.3, 1.0, 2.5])
A, B = 1.5, 0.4


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("a * x^2 + b", "a b", A * X**2 + B),
        ("-x^2 * b + 2^-a^2", "b a", -(X**2) * A + 2 ** -(B**2)),
        ("y = a·x² − b×x⁻¹", "a b", A * X**2 - B / X),
        ("f(t) = a * np.exp(-t/tau)\n + 1e−1", "a tau", A * np.exp(-X / B) + 0.1),
        ("rate ~ lambda * x + gamma / gamma(x)", "lambda gamma", A * X + B / special.gamma(X)),
        ("min + e * max(x, 1, 0.5)", "min e", A + B * np.maximum(X, 1)),
        ("a * (x - 2)**-3 + b * 10**30 / 10**29", "a b", A / (X - 2) ** 3 + 10 * B),
        ("a * (0.5 < x <= 1) - (x > 2) * b", "a b", [0, A, -B]),
        ("where(x > 0.5 & x < 2 | x < 0, a, b)", "a b", [B, A, B]),
        ("a if not x == 1 else b", "a b", [A, B, A]),
        ("τ * Sin(2*π*x) + k₁ * LN(x)", "τ k1", A * np.sin(2 * np.pi * X) + B * np.log(X)),
        ("a * log(x, 2) + b * math.e^x + 07", "a b", A * np.log2(X) + B * np.exp(X) + 7),
    ],
)
def test_a_formula_means_what_it_says(text, names, expected):
    model = as_model(text)
    assert model.names == tuple(names.split())
    assert_allclose(model(X, A, B), expected, rtol=1e-13)
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(copy(X, **dict(zip(model.names, (A, B), strict=True))), expected, rtol=1e-13)


def test_the_functions_of_one_argument_are_the_usual_ones():
    others = {"ln": np.log, "sigmoid": special.expit, "heaviside": np.sign, "round": np.round}
    others["softplus"] = lambda x: np.log1p(np.exp(x))
    for name in (name for name, (_, least, _) in FUNCTIONS.items() if least == 1):
        libraries = (getattr(each, name) for each in (math, special, np) if hasattr(each, name))
        x = 1.3 if name == "acosh" else 0.3
        expected = (others.get(name) or next(libraries))(x)
        assert as_model(f"a * {name}(x)")(x, 1) == pytest.approx(expected, rel=1e-12), name


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("a + 2x", "x", r"Write 2 \* x"),
        ("(a + x)(b + x)", "(b", "operator is missing"),
        ("a * sin x", "x", r"sin\(x\)"),
        ("a * expp(x)", "expp", "Did you mean exp"),
        ("a(1 + x)", "a(", r"a \* \("),
        ("a * (x + b", "(", "never closed"),
        ("a * x) + b", ")", "never opened"),
        ("a * / x", "/", "missing here"),
        ("a * |x|", "|x", "abs"),
        ("a * [x + 1]", "[", "round brackets"),
        ("a * x + 0,5", ",", "with a point"),
        ("a * e^(-x)", "e^", r"exp\("),
        ("log(y) = a * x", "=", "Solve the equation"),
        ("y = a * x + y/2", "y/", "both sides"),
        ("where(x = 1, a, b)", "=", "=="),
        ("a * max(x)", "max", "2 or more"),
        ("a * x * 10**400", "400", "inf"),
        ("a * exp(-t/tau)", "t/", r"f\(t\) ="),
        ("a * x + x.real", "x.real", "not one of the predictors"),
        ("a * x if b", "a *", "cannot be read"),
        ("a * x + open('file')", "open", "not a known function"),
        ("a * x + 'Dose (nM)'", "'Dose", "backquotes"),
        ("a * x * (band == 'g')", "band", "not one of the predictors"),
    ],
)
def test_a_mistake_is_pointed_at(text, place, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        as_model(text)
    _, line, carets = str(caught.value).split("\n")
    assert line[carets.index("^") :].startswith(place)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("2 * x", "no parameters"),
        ("a + b", "x does not appear"),
        ("x + a" * 3000, "over the limit"),
        ("(" * 3000 + "a * x" + ")" * 3000, "too deeply"),
        ("-" * 9000 + "a * x", "too deeply"),
        ("(0 < " * 60 + "a * x" + " < 1)" * 60, "too long"),
        ("x" + "".join(f"+a{i}" for i in range(501)), "501 parameters"),
    ],
    ids=range(8),
)
def test_what_is_no_model_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        as_model(text)


def test_any_text_is_a_model_or_a_clear_error():
    words = "x x a a b 2 .5 + - * * / ^ ( ) ( ) , < == = if else not and in 'g' exp max e ² ` :"
    random, accepted = np.random.default_rng(0), 0
    for _ in range(4000):
        text = "a * x " + " ".join(random.choice(words.split(), random.integers(1, 7)))
        try:
            accepted += "a" in as_model(text).names
        except ValueError as error:
            assert "formula" in str(error)
    assert accepted > 20


def test_predictors_have_their_columns_names():
    for text, columns in [
        ("a * x1 + b * x2^2", ()),
        ("a * x[0] + b * x[1]^2", ()),
        ("f(x, y) = a * x + b * y^2", ()),
        ("a * `Dose (nM)` + b * pi^2", ("Dose (nM)", "pi")),
        ("f(i, s) = a * s + b * i^2", ("s", "i")),
        ("a * lc.mjd + b * Time^2", ("lc.mjd", "lc.time")),
    ]:
        assert_allclose(formula_model(text, columns)((X, X + 1), A, B), A * X + B * (X + 1) ** 2)
    assert formula_model("a * mjd", ("mjd",)).names == formula_model("a * x", ("mjd",)).names
    assert as_model("a * (x - x1)").names == ("a", "x1")
    with pytest.raises(ValueError, match="If inhb is the predictor, write inhib"):
        formula_model("v * s / inhb", ("s", "inhib"))
    with pytest.raises(ValueError, match="x1, x2"):
        jaxfit.fit("a * x + b * y", (X, X), X)


def test_a_predictor_may_be_compared_with_text():
    text = "a * ('g' == band) + b * t * (band not in ('g', 'i')) + (band != 'r')"
    model = formula_model(text, ("t", "band"))
    assert_allclose(model((X, ["g", "r", "i"]), A, B), [A + 1, B * X[1], 1])
    with pytest.raises(TypeError, match="holds numbers"):
        model((X, X), A, B)


def test_formulas_that_compute_the_same_share_their_programs():
    texts = "a * x^2", "f(t) = height * t**2", "a * x^3"
    first, same, other = (Source(as_model(t), (), np.dtype(float)).for_length(1)[0] for t in texts)
    assert first == same != other


def test_a_formula_is_fitted():
    # Puromycin, treated (Treloar 1974), and the answer of R's nls.
    conc = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rate = [76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200]
    result = jaxfit.fit("lambda * x / (km + x)", conc, rate, p0=[200, 0.1])
    assert_allclose(list(result.params.values()), [212.7, 0.06412], rtol=1e-4)
    assert_allclose(list(result.stderr.values()), [6.947, 0.008281], rtol=1e-4)
    assert pickle.loads(pickle.dumps(result)).predict(0.06412) == pytest.approx(106.35, rel=1e-3)
    assert as_model("hill") is models.hill


def test_ties_follow_chains_and_ignore_what_they_are_given():
    tied = tie(models.bazin, {"fall": "4 * rise", "rise": lambda t0, factor=2: factor * t0})
    assert tied.names == models.bazin.names
    for model in tied, pickle.loads(pickle.dumps(tied)):
        assert_allclose(model(X, 5, 1, 3, np.nan, np.nan), models.bazin(X, 5, 1, 3, 6, 24))
        assert model.ties["fall"](amplitude=5, baseline=1, t0=3.0, rise=0, fall=0) == 24
    assert tied.logarithmic == tied.scales == ()
    again = tie(tie(models.bazin, {"fall": "4 * rise"}), {"t0": "fall"})
    assert_allclose(again(X, 5, 1, 0, 2, 0), models.bazin(X, 5, 1, 8, 2, 8))
    assert pickle.loads(pickle.dumps(again)) is again


@pytest.mark.parametrize(
    ("tied", "linear"),
    [
        ({"fall": "2 * rise"}, ("amplitude", "baseline")),
        ({"baseline": "amplitude / rise + 1"}, ("amplitude",)),
        ({"baseline": "amplitude^2"}, ()),
        ({"rise": "amplitude"}, ("baseline",)),
    ],
)
def test_a_tied_model_knows_what_is_still_linear(tied, linear):
    assert tie(models.bazin, tied).linear == linear


@pytest.mark.parametrize(
    ("tied", "message"),
    [
        ({"fal": "rise"}, "Did you mean 'fall'"),
        ({"fall": "2 * rize"}, "Did you mean rise"),
        ({"fall": lambda rize: rize}, "Did you mean 'rise'"),
        ({"fall": "fall + 1"}, "tied to itself"),
        ({"fall": "rise", "rise": "t0", "t0": "fall"}, "fall needs rise needs t0 needs fall"),
        ({"fall": 3}, "fixed"),
    ],
)
def test_a_bad_tie_is_explained(tied, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tie(models.bazin, tied)
