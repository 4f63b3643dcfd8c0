"""Reading and rewriting traced computations."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

Rule = Callable[[JaxprEqn], Callable | None]


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with those of the calls and loops inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """The jaxpr with each equation for which ``rule`` gives a function replaced by a call of it."""

    def within(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(within, value))
        return rewritten(value, rule) if hasattr(value, "eqns") else value

    def replaced(eqn: JaxprEqn) -> JaxprEqn:
        if function := rule(eqn):
            (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in eqn.invars)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        if not any(
            rule(each) for jaxpr in jaxprs_in_params(eqn.params) for each in equations(jaxpr)
        ):
            return eqn
        return eqn.replace(params={name: within(value) for name, value in eqn.params.items()})

    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:  # it is closed over constants
        return jaxpr.replace(jaxpr=rewritten(jaxpr.jaxpr, rule))
    return jaxpr.replace(eqns=[replaced(eqn) for eqn in jaxpr.eqns])
