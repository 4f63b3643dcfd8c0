"""A fault in the call raises at once, and names its cause."""

import numpy as np
import numpyro.distributions as dist
import pytest

from jaxfit import fit_mixture, models
from jaxfit.parameters import Prior
from tests import hogg


@pytest.mark.parametrize(
    "option",
    [
        {"clip": 3},
        {"loss": "huber"},
        {"family": "poisson"},
        {"link": "log"},
        {"y_cov": np.eye(20)},
        {"x_sigma": hogg.sigma_x},
        {"shared": ["slope"]},
        {"dtype": "float32"},
    ],
)
def test_options_that_do_not_apply_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"fit_mixture does not take.* {next(iter(option))}"):
        fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"slop": (0, 1)}}, "Did you mean 'slope'"),
        ({"priors": {"noise": (0, 1)}}, "Unknown parameter in priors: 'noise'"),
        ({"priors": [dist.Normal()]}, "dict by parameter"),
        ({"priors": {"slope": 2}}, "NumPyro distribution"),
        ({"priors": {"slope": (1, 0)}}, "low < high"),
        ({"priors": {"slope": dist.Poisson(2)}}, "continuous"),
        ({"priors": {"slope": dist.Normal(np.zeros(2))}}, "one number"),
        ({"priors": {"slope": dist.Gamma(np.ones(2))}}, "one per curve"),
        ({"priors": {"outlier_mean": Prior(0, -1)}}, "positive width"),
        ({"priors": {"slope": (0, 1)}, "tied": {"slope": "intercept"}}, "slope is tied"),
        ({"upper_limit": hogg.y}, "true or false"),
        ({"priors": {"slope": (0, 1)}, "fixed": {"slope": 2}}, "slope is fixed"),
        ({"priors": {"slope": (0, 1)}, "bounds": {"slope": (2, 3)}}, "no value"),
        ({"priors": {"outlier_fraction": (2, 3)}}, "no value"),
        ({"fixed": {"outlier_fraction": 0}}, "strictly between 0 and 1"),
        ({"fixed": {"scatter": -1}}, "not negative"),
        ({"scatter": True, "absolute_sigma": False}, "scatter cannot be combined"),
        ({"scatter": False, "priors": {"scatter": (0, 1)}}, "Unknown parameter in priors"),
        ({"method": "lm"}, "auto, hmc, nuts, svi"),
        ({"chains": 1}, "at least 2 chains"),
        ({"draws": 2.5}, "whole number"),
        ({"seed": -1}, "seed"),
        ({"drawz": 10}, "Did you mean 'draws'"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_mixture(models.line, hogg.x, hogg.y, hogg.sigma_y, **options)


def test_a_parameter_cannot_take_the_name_of_the_noise():
    with pytest.raises(ValueError, match="rename"):
        fit_mixture(lambda x, noise: noise * x, hogg.x, hogg.y)
