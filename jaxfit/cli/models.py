"""`jaxfit models`."""

import inspect
from argparse import Namespace

from jaxfit.models import BUILT_IN


def run(arguments: Namespace) -> None:
    for name, model in BUILT_IN.items():
        if hasattr(model, "names"):
            parameters = ", ".join(model.names)
        else:
            name, parameters = f"{name}:N", f"{', '.join(model(2).names)} (for N = 2)"
        summary = (inspect.getdoc(model) or "").split("\n\n")[0].replace("\n", " ")
        print(f"{name:<18}{parameters}\n{'':<18}{summary}")
    print(f"{'linear':<18}intercept, and a coefficient for each column of --x")
    print(f"{'':<18}Multiple regression or, with --family and --link, a GLM.")
