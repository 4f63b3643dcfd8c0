"""The Bayesian outlier mixture of Hogg, Bovy & Lang 2010 (arXiv:1008.4686), for whole batches."""

from jaxfit.mixture.mixture import fit_mixture, fit_mixture_quietly
from jaxfit.mixture.posterior import Posterior

__all__ = ["Posterior", "fit_mixture", "fit_mixture_quietly"]
