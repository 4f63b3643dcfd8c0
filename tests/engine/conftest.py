import warnings

import jax
import pytest

import jaxfit


@pytest.fixture
def quiet():
    """For tests whose curves are meant to fail."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxfit.FitWarning)
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
