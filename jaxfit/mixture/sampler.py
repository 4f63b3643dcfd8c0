"""What the kernels that draw from a chunk's posteriors have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jaxfit._backend.programs import Demands, Function
from jaxfit._backend.sums import Tiling
from jaxfit.mixture.density import Structure
from jaxfit.mixture.target import Frame, Target
from jaxfit.solver.points import Chunk


class Effort(NamedTuple):
    """Numbers that can change without compiling again."""

    steps: Any  # leapfrog steps in a transition of HMC
    thinning: Any  # transitions per draw, in warm-up too
    acceptance: Any  # the rate that the step size is tuned for


class Draws(NamedTuple):
    values: Any  # (D, chains, draws, C)
    divergences: Any
    efficiency: Any = None  # of an approximation, as a proposal for importance sampling


@dataclass(frozen=True)
class Sampler:
    """A kernel whose ``common`` argument is the user's priors, a seed and an ``Effort``."""

    structure: Structure
    chains: int
    draws: int
    demands = Demands(heavy=True, depth=64)  # the depth keeps a call's draws to a few megabytes

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: tuple, chunk: Chunk
    ) -> tuple[Draws, Array]:
        priors, seed, effort = common
        target = Target.of(self.structure, self.chains, function, tiling, constants, priors, chunk)
        frame = target.first_frame()
        return self.sample(target, frame, target.first_positions(frame), target.keys(seed), effort)

    def sample(
        self, target: Target, frame: Frame, start: Array, keys: Array, effort: Effort
    ) -> tuple[Draws, Array]:
        """From each lane's start and random key: the draws, and the outlier probabilities."""
        raise NotImplementedError
