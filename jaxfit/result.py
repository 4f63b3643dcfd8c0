"""What a fit returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from jaxfit.fits import Fits
from jaxfit.status import count_statuses


# The modules behind these methods are imported on first use, to keep `fit` quick to load.
@dataclass(frozen=True, eq=False, repr=False)
class FitResult(Fits):
    """The fits of one curve or a batch, as NumPy arrays in the batch's shape and order.

    ``params``, ``stderr`` and ``at_bound`` are dicts by parameter name, and ``cov`` is in the order
    of ``names``. ``status`` says how each fit ended, and ``ok`` is true where it converged.
    """

    @cached_property
    def p_flat(self) -> Any:
        """The p-value of the fit against a constant."""
        from jaxfit.inference.likelihood import p_flat

        return self.shaped(p_flat(self))

    @cached_property
    def aic(self) -> Any:
        from jaxfit.inference.likelihood import information_criterion

        return self.shaped(information_criterion(self, "aic"))

    @cached_property
    def bic(self) -> Any:
        from jaxfit.inference.likelihood import information_criterion

        return self.shaped(information_criterion(self, "bic"))

    def plot(self, **options: Any) -> Any:
        """A Matplotlib figure: one curve with its band and residuals, or a gallery of a batch."""
        from jaxfit.plot import plot

        return plot(self, **options)

    def without_data(self) -> Self:
        """The result without its points, so without what needs them: plots, diagnostics, refits."""
        remembered = {name: getattr(self, name).reshape(-1) for name in ("p_flat", "aic", "bic")}
        return replace(self, snapshot=None, kept=None, remembered=remembered)

    def to_arrow(self) -> Any:
        """A ``pyarrow.Table`` with a row per curve."""
        from jaxfit.inference.tables import columns_of, with_keys

        return with_keys(columns_of(self), self.keys, self.coords)

    def to_pandas(self) -> Any:
        """A ``pandas.DataFrame`` with a row per curve."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def to_xarray(self) -> Any:
        """An ``xarray.Dataset`` on the coordinates of the DataArray that was fitted."""
        from jaxfit.inference.tables import to_xarray

        return to_xarray(self)

    def __repr__(self) -> str:
        if self.shape:
            parts = [f"{count:,} {name}" for name, count in count_statuses(self.status).items()]
            return f"<FitResult of {self.model.name}, shape {self.shape}: {', '.join(parts)}>"
        parts = [
            f"{name}={value:.6g}±{self.stderr[name]:.2g}" for name, value in self.params.items()
        ]
        return f"<FitResult of {self.model.name}, {self.status.name.lower()}: {', '.join(parts)}>"
