"""Turns JAX's complaints about a function that it cannot trace into what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from jax import errors

# Each kind of complaint, by its types or by its words, and the advice for it.
_ADVICE = (
    (
        errors.TracerArrayConversionError,
        None,
        "calls numpy or scipy on its arguments. Use jax.numpy instead (import jax.numpy as jnp; "
        "jnp.exp for np.exp), and jax.scipy for scipy.",
    ),
    (
        errors.TracerBoolConversionError,
        "truth value",
        "uses a Python `if`, `and`, `or`, `min` or `max` on its arguments. Use jax.numpy's "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead.",
    ),
    (
        errors.NonConcreteBooleanIndexError,
        "immutable",
        "selects or assigns by index. Use jax.numpy's jnp.where(condition, a, b) instead.",
    ),
    (
        (errors.ConcretizationTypeError, errors.TracerIntegerConversionError),
        "converted to Python scalars",
        "turns an argument into a Python number, as float(), int() and the math module do. Use "
        "jax.numpy instead (import jax.numpy as jnp; jnp.exp for math.exp).",
    ),
    (
        (),
        "custom_vjp",
        "calls a function that JAX can differentiate only in reverse mode, such as odeint. For an "
        "ODE, use diffrax with adjoint=diffrax.ForwardMode(); otherwise write a jax.custom_jvp.",
    ),
)


@contextmanager
def explaining(subject: str) -> Iterator[None]:
    """Around a trace of ``subject``, which begins the message."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        for kinds, words, advice in _ADVICE:
            if isinstance(error, kinds) or (words and words in str(error)):
                raise TypeError(f"{subject} {advice}") from error
        raise
