"""What kind of fit a result is: the questions that everything worked out from it asks."""

import numpy as np

from jaxfit.core.families import Binomial, Gamma, Poisson
from jaxfit.core.losses import Robust
from jaxfit.fits import Fits


def has_solution(fits: Fits) -> np.ndarray:
    return ~np.isnan(fits.solution.cost)


def is_robust(fits: Fits) -> bool:
    return isinstance(fits.setup.objective, Robust)


def has_family(fits: Fits) -> bool:
    """Whether the noise is not Gaussian, so that its variance follows from the mean."""
    return isinstance(fits.setup.objective, Poisson | Binomial | Gamma)


def estimates_dispersion(fits: Fits) -> bool:
    """Whether the cost's unit comes from the residuals, so that tests are by F and not by χ²."""
    return not fits.absolute or is_robust(fits)


def has_scatter(fits: Fits) -> bool:
    """Whether an intrinsic scatter, free or fixed, follows the model's parameters."""
    return len(fits.names) > len(fits.model.names)


def fits_scatter(fits: Fits) -> bool:
    return len(fits.model.names) in fits.setup.free


def shares_scatter(fits: Fits) -> bool:
    return len(fits.model.names) in shared_indices(fits)


def mean_indices(fits: Fits) -> tuple[int, ...]:
    """The numbers of the free parameters that are the model's own."""
    return tuple(index for index in fits.setup.free if index < len(fits.model.names))


def shared_indices(fits: Fits) -> tuple[int, ...]:
    free = fits.setup.free
    return free[len(free) - fits.setup.shared :]
