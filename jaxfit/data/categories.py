"""Text as a predictor, such as a filter's name: ``jnp.where(band == "g", ...)``.

Kernels hold only numbers, so each label becomes a code, which is a hash of its text. A model gets
the codes as a ``Category``, which hashes whatever it is compared with. Neither side therefore
depends on which other labels a batch holds, or on their order.
"""

import hashlib
import inspect
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Real
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.devices import jax_settings
from jaxfit._backend.tracing import unjitted
from jaxfit.data.arrays import Ragged, each, has_rows, is_arrow_lists, numeric
from jaxfit.parameters import signature_of

_CODE_BYTES = 6  # which a float64 holds exactly
_PROBED_POINTS = 7
_LISTED_LABELS = 10


def plain_label(label: Any) -> str:
    """A label without outer spaces, and with its accents in one form. It is empty if missing."""
    if isinstance(label, bytes):
        label = label.decode()
    if label is None or (label != label) is not False:  # NaN, or pandas' NA
        return ""
    return unicodedata.normalize("NFC", str(label).strip())


def code_of(label: str) -> float:
    """A number between 0 and 1 that stands for a plain label in every process."""
    digest = hashlib.blake2b(label.encode(), digest_size=_CODE_BYTES).digest()
    return int.from_bytes(digest) / 256**_CODE_BYTES if label else np.nan


class _Codes(dict):
    def __missing__(self, label: Any) -> float:
        return self.setdefault(label, code_of(plain_label(label)))


def encode(text: Any) -> tuple[Any, dict[float, str]]:
    """Labels as codes in the same shape, with NaN where missing, and the label of each code."""
    codes = _Codes()

    def coded(value: Any) -> Any:
        if isinstance(value, Ragged):
            return each(coded, value)
        if is_arrow_lists(value):
            return [coded(row or []) for row in value.to_pylist()]
        labels: Any = np.ma.asarray(value, object if isinstance(value, list | tuple) else None)
        flat = labels.ravel().tolist()
        if labels.dtype == object and labels.ndim == 1 and has_rows(flat):
            return [None if row is None else coded(row) for row in flat]
        return np.fromiter(map(codes.__getitem__, flat), float, len(flat)).reshape(labels.shape)

    return coded(text), {c: plain_label(label) for label, c in codes.items() if not np.isnan(c)}


def encode_like(value: Any, known: Mapping[float, str]) -> Any:
    """The codes for new values of a text predictor. The ``known`` codes stand for themselves."""
    if may_be_text(value):
        return encode(value)[0]
    codes = numeric("x", value)
    flat = np.asarray(codes.values if isinstance(codes, Ragged) else codes)
    if not (np.isin(flat, [*known]) | np.isnan(flat)).all():
        example = next(iter(known.values()), "g")
        raise TypeError(
            f"This predictor was text in the fit, so give it as text, like {example!r}."
        )
    return codes


def may_be_text(value: Any) -> bool:
    """False where a glance at its type, or at its first item, shows that a value is numbers."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    value = value.values if isinstance(value, Ragged) else value
    if isinstance(value, Real):
        return value != value
    return getattr(getattr(value, "dtype", None), "kind", "O") in "OSUT"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Category:
    """A text predictor as a model sees it. It has ``==``, ``!=``, ``isin`` and ``map``."""

    codes: Array

    @classmethod
    def of(cls, value: Any) -> "Category":
        """From codes, or from text."""
        if isinstance(value, Category):
            return value
        return cls(jnp.asarray(encode(value)[0]) if may_be_text(value) else value)

    def __eq__(self, label: object) -> Array:  # type: ignore[override]
        if not isinstance(label, str):
            self._refuse()
        return self.codes == code_of(plain_label(label))

    def __ne__(self, label: object) -> Array:  # type: ignore[override]
        return ~(self == label)

    def isin(self, labels: Iterable[str]) -> Array:
        """Where it is any of these."""
        labels = [labels] if isinstance(labels, str) else labels
        return reduce(jnp.logical_or, (self == label for label in labels), self.codes < 0)

    def map(self, values: Mapping[str, Any]) -> Array:
        """The value for each point's label, which may be a parameter. It is NaN for any other."""
        found = jnp.full(self.codes.shape, jnp.nan)
        for label, value in values.items():
            found = jnp.where(self == label, value, found)
        return found

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            'A text predictor can only be compared with text, as in jnp.where(band == "g", a, b), '
            'or looked up, as in band.map({"g": a, "r": b}).'
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __lt__ = __gt__ = __bool__ = _refuse


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Probe(Category):
    """A category that tells which labels it is compared with."""

    record: Callable[[str], None] = field(metadata={"static": True})

    def __eq__(self, label: Any) -> Array:  # type: ignore[override]
        equal = super().__eq__(label)
        self.record(plain_label(label))
        return equal


def text_predictors(model: Any, count: int, several: bool) -> dict[int, set[str]]:
    """The places in x of the predictors that a model compares with text, and those labels.

    It is the model that decides, and not the data: a band called "350" is as much text as "g" is.
    """

    def compared(places: list[int]) -> dict[int, set[str]]:
        labels: dict[int, set[str]] = {place: set() for place in sorted(places)}
        faults: list[Exception] = []

        def call(numbers: Array, value: Array) -> None:
            x = [_Probe(numbers, labels[i].add) if i in labels else numbers for i in range(count)]
            try:
                unjitted(model.function)(tuple(x) if several else x[0], *[value] * len(model.names))
            except Exception as error:  # it needs numbers there, or has a fault that the fit shows
                faults.append(error)

        with jax_settings(True):
            jax.eval_shape(call, np.ones(_PROBED_POINTS), 1.0)
        if faults and isinstance(faults[0], NameError):  # which would hide a comparison after it
            raise faults[0]
        return labels

    found: dict[int, set[str]] = {}
    # A trace may stop at one text predictor before it reaches another, so they come one by one.
    while not model.built_in:
        trials = (compared([*found, place]) for place in range(count) if place not in found)
        if not (more := next((labels for labels in trials if all(labels.values())), None)):
            break
        found = more
    return found


def warn_of_mismatch(expected: set[str], held: set[str]) -> None:
    """`band == "r"` is false for "R" and for "ZTF_r", and a prior would hide that."""
    misspelt = {*map(str.casefold, expected - held)} & {*map(str.casefold, held - expected)}
    if misspelt or (held and not expected & held):
        wanted, given = (", ".join(map(repr, sorted(s)[:_LISTED_LABELS])) for s in (expected, held))
        warnings.warn(
            f"The model compares a predictor with {wanted}, but these curves have {given}. "
            "Labels must match exactly.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class _OfCategories:
    """A function of x, to which the codes of some predictors are given as categories."""

    function: Callable
    places: tuple[int, ...]

    def __call__(self, x: Any, *args: Any, **keywords: Any) -> Any:
        given = x if isinstance(x, tuple) else (x,)
        parts = tuple(Category.of(p) if i in self.places else p for i, p in enumerate(given))
        return unjitted(self.function)(
            parts if isinstance(x, tuple) else parts[0], *args, **keywords
        )

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(self.function)


def with_categories(model: Any, places: Iterable[int]) -> Any:
    """A model whose predictors at these places are codes, from one that takes them as text."""
    if not (places := tuple(places)):
        return model
    guess = model.guess and _OfCategories(model.guess, places)
    return replace(model, function=_OfCategories(model.function, places), guess=guess)
