"""Compiling dominates these tests, so most of them use one program: a line with sigma.

Files may run in separate processes, so all that needs another program is in test_answers.py.
"""

import pytest

import jaxfit
from tests import hogg


@pytest.fixture(scope="session")
def weak():
    """Hogg's table with the default priors."""
    return jaxfit.fit_mixture(jaxfit.models.line, hogg.x, hogg.y, hogg.sigma_y)
