"""The base of what ``diagnostics`` and ``compare`` return."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from jaxfit.fits import Fits
from jaxfit.inference.tables import with_keys
from jaxfit.messages import unknown


class Record(Mapping):
    """Numbers about a batch of fits, by attribute or by key, and as a table."""

    per_curve: ClassVar[tuple[str, ...]]
    others: ClassVar[tuple[str, ...]] = ()
    _fits: Fits

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(*unknown("entry", name, self).args)
        return getattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in (*self.per_curve, *self.others)

    def __iter__(self) -> Iterator[str]:
        return iter((*self.per_curve, *self.others))

    def __len__(self) -> int:
        return len(self.per_curve) + len(self.others)

    def columns(self) -> dict[str, np.ndarray]:
        """The numbers that each curve has one of, flat and without the curves' keys."""
        return {name: np.ravel(self[name]) for name in self.per_curve}

    def to_arrow(self) -> Any:
        """A ``pyarrow.Table`` with a row per curve."""
        return with_keys(list(self.columns().items()), self._fits.keys, self._fits.coords)

    def to_pandas(self) -> Any:
        """A ``pandas.DataFrame`` with a row per curve."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def __repr__(self) -> str:
        kind, shape = type(self).__name__, self._fits.shape
        if shape:
            return f"<{kind} of shape {shape}: {', '.join(self)}>"
        return f"<{kind}: {', '.join(f'{name}={self[name]:.4g}' for name in self.per_curve)}>"
