"""Names for compiled programs that every process agrees on, and that change if the program would.

A value is described only if jaxfit's source, the libraries' versions and the description together
fix all that it does. That is never so of a user's own function or class, which can read anything.
"""

import dataclasses
import hashlib
import os
import platform
import re
import sys
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives

from jaxfit._backend import devices
from jaxfit._backend.jaxprs import equations
from jaxfit._backend.tracing import Traced

_PACKAGE, _JAX = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(jax.__file__).parent}{os.sep}")
_LIBRARIES = "jax", "jaxlib", "numpy", "scipy", "numpyro", "optax"
_PROCESSOR = r"^(?:model name|flags|Features|CPU part)\s*:.*"  # on x86 and on Arm
_ATOMS = type(None), bool, int, float, complex, str, bytes, range, slice
_PRIMITIVES = {
    each
    for module in (primitives, jax.lax)
    for each in vars(module).values()
    if isinstance(each, Primitive)
}


class _Opaque(Exception):
    """A value that has no description."""


def key(device: Any, *parts: Any) -> str | None:
    """A hash of the parts and of all else that shapes a program there. None if one is opaque."""
    try:
        described = describe(parts)
    except _Opaque, RecursionError:
        return None
    settings = {**jax.config.values, "XLA_FLAGS": os.environ.get("XLA_FLAGS")}
    # If the source was edited since it was imported, this process runs neither version for certain.
    context = _IMPORTED, _source(), _versions(), _hardware(device), sorted(settings.items())
    return hashlib.sha256(repr((context, described)).encode()).hexdigest()


def describe(value: Any) -> Any:
    """Nested lists of text. Values that differ, as ``==`` or in type, have different ones."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return repr(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    if kind is Traced and not _is_standard(value.jaxpr):
        raise _Opaque
    if isinstance(value, type):
        return _class_name(value)
    return [_class_name(kind), *map(describe, _contents(value))]


def _contents(value: Any) -> list:
    kind = type(value)
    if isinstance(value, tuple | list):
        return list(value)
    if kind is dict:
        return list(value.items())
    if kind in (set, frozenset):
        return sorted(repr(describe(each)) for each in value)
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is FunctionType and (code := value.__code__).co_filename.startswith(_PACKAGE):
        place = code.co_filename.removeprefix(_PACKAGE), *code.co_positions()
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [repr(place), cells, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.node_data(), value.children()]
    if isinstance(value, Enum):
        return [value.name]
    if kind.__module__.startswith("jaxfit."):
        if dataclasses.is_dataclass(value):
            return [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        if hasattr(value, "__dict__"):
            return [vars(value)]
    elif callable(value) and kind is not jax.sharding.Mesh:
        if getattr(jnp, name := getattr(value, "__name__", ""), None) is value:
            return [name]
    elif kind.__module__.startswith(("jax", "numpy")) and " at 0x" not in (text := repr(value)):
        return [text]  # a type, a shape or a primitive's parameter
    raise _Opaque


def _class_name(kind: type) -> str:
    library = kind.__module__.partition(".")[0]
    if library not in ("builtins", "functools", "jaxfit", *_LIBRARIES):
        raise _Opaque
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_standard(jaxpr: Any) -> bool:
    """Whether its primitives and their derivatives, which it holds only by name, are JAX's own."""
    for eqn in equations(jaxpr):
        if eqn.primitive not in _PRIMITIVES or eqn.primitive.name.startswith("custom_vjp"):
            return False
        if eqn.primitive.name == "custom_jvp_call":
            file = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or ""
            # JAX's own custom_derivatives.py only wraps rules that were written elsewhere.
            if not file.startswith((_JAX, _PACKAGE)) or "custom_derivatives" in file:
                return False
    return True


def _source() -> str:
    files = sorted(Path(_PACKAGE).rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _versions() -> tuple[str, ...]:
    return sys.version, *map(version, _LIBRARIES)


@cache
def _hardware(device: Any) -> tuple:
    """Where the processor's instruction sets are not listed, programs are kept for each host."""
    processor = [platform.machine(), platform.node()]
    with suppress(OSError):
        listing = Path("/proc/cpuinfo").read_text()
        processor = sorted(set(re.findall(_PROCESSOR, listing, re.MULTILINE))) or processor
    software = device.client.platform_version
    return device.id, device.device_kind, software, processor, devices.cores()


_IMPORTED = _source()
