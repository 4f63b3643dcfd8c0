"""Clocks and tables that the benchmarks share."""

import platform
import time
from pathlib import Path

import jax

from jaxfit._backend.devices import cores


def once(function):
    """The seconds that one call takes, and what it returns."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def warm(function, repeats=3):
    """The best of several calls after a first one, and what that one returns."""
    return in_turns(function, rounds=repeats)[0]


def in_turns(*functions, rounds=5):
    """``warm`` for several functions. Taking turns, they share any drift in the machine's speed."""
    results = [function() for function in functions]
    times = [[once(function)[0] for function in functions] for _ in range(rounds)]
    return list(zip(map(min, zip(*times, strict=True)), results, strict=True))


def duration(seconds):
    unit, size = next(
        (u, s) for u, s in [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 0)] if seconds >= s
    )
    return f"{seconds / (size or 1e-9):.3g} {unit}"


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def describe_machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {cores()} cores of {processor}"
    )
