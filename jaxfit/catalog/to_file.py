"""`fit_to_file`: a catalog in, a file of fits out, with no more than a batch in memory."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jaxfit._backend.devices import using
from jaxfit.catalog.call import make_job
from jaxfit.catalog.checkpoint import Checkpoint
from jaxfit.catalog.files import Files, locate
from jaxfit.catalog.provenance import describe, fingerprint
from jaxfit.catalog.run import open_catalog
from jaxfit.catalog.tabulate import Tabulation
from jaxfit.catalog.writers import check_format, locked, write_table


def fit_to_file(
    model: Any,
    table: Any,
    output: str | os.PathLike,
    *,
    derive: str | Sequence[str] = (),
    interval: str | bool | None = None,
    level: float = 0.95,
    diagnostics: bool = False,
    residuals: str | os.PathLike | None = None,
    resume: bool = False,
    on_result: Callable[[Any], None] | None = None,
    client: Any = None,
    device: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Counter[str]:
    """Fit a table as `fit_table` does, and write a row for each curve.

    Parameters
    ----------
    output
        A CSV, TSV, Parquet, FITS or ECSV file, by its extension. It appears whole or not at all,
        and only one run at a time may write it.
    derive
        Names of the model's own quantities to add, such as ``"t_peak"``.
    interval, level
        True, or a method of `FitResult.interval`, to add ``NAME_low`` and ``NAME_high``.
    diagnostics
        Whether to add the columns of `FitResult.diagnostics`.
    residuals
        A second file, with each point's residual and whether it was used or clipped.
    resume
        Go on with a run that was stopped, provided that the input and options are the same.
    on_result
        Called with the result of each batch, in order.
    client, device, progress, **options
        As in `fit_table`.

    Returns
    -------
    Counter
        How many curves ended with each status.
    """
    job = make_job(model, **options)
    derive = [derive] if isinstance(derive, str) else list(derive)
    if job.mixture and (derive or diagnostics or interval not in (None, False, True, "wald")):
        raise ValueError("A mixture has no derive or diagnostics, and only one kind of interval.")
    table = locate(table)
    files = table if isinstance(table, Files) else None
    if resume and not files:
        raise ValueError("Only a run on files can be resumed.")
    outputs = {"fits": Path(output)} | ({"points": Path(residuals)} if residuals else {})
    tabulation = Tabulation(derive, interval, level, diagnostics, bool(residuals), bool(on_result))
    check_outputs(list(outputs.values()), files)
    for kind, path in outputs.items():
        check_format(path, tabulation.names(job) if kind == "fits" else job.request.by)

    extras = {"derive": derive, "interval": interval, "level": interval and level}
    description = describe(job, options | {name: v for name, v in extras.items() if v})
    run = fingerprint(job, files, description)
    run |= {
        "diagnostics": diagnostics,
        "residuals": bool(residuals),
        "the use of Dask": bool(client),
    }
    with using(None if client else device), ExitStack() as locks:
        for path in outputs.values():
            locks.enter_context(locked(path))
        checkpoint = Checkpoint(Path(f"{output}.partial"), run, resume)
        done = checkpoint.done
        if done and on_result:
            warnings.warn(
                "A report or summary needs every fit, so the finished parts are fitted again.",
                stacklevel=2,
            )
            done = set()
        try:
            with open_catalog(job, table, checkpoint.scratch) as catalog:
                for path in outputs.values():  # the keys may come from the table's header
                    check_format(path, catalog.keys)
                parts = catalog.run(partial(tabulation, job), client, progress, done, device)
                for index, made in parts:
                    for tables, result in made:
                        for kind, path in outputs.items():
                            check_format(path, tables[kind].column_names)
                        if on_result:
                            on_result(result)
                    checkpoint.save(index, [tables for tables, _ in made])
        finally:
            if not checkpoint.done:
                checkpoint.remove()
        counts = _write(checkpoint, outputs, description)
    if not counts:
        chosen = f" that pass the filter {job.request.where!r}" if job.request.where else ""
        raise ValueError(f"The table has no rows{chosen}.")
    return counts


def _write(
    checkpoint: Checkpoint, outputs: dict[str, Path], description: dict[str, Any]
) -> Counter[str]:
    """Join the parts into the outputs, unless there are none, and count their statuses."""
    counts: Counter[str] = Counter()
    for fits in checkpoint.tables("fits"):
        counts.update({c["values"]: c["counts"] for c in fits["status"].value_counts().tolist()})
    if counts:
        for kind, path in reversed(outputs.items()):
            write_table(path, partial(checkpoint.tables, kind), description)
    checkpoint.remove()
    return counts


def check_outputs(outputs: list[Path], files: Files | None) -> None:
    """Refuse, before any work, what could not be written or would destroy the input."""
    inputs = files.on_disk if files else []
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError("Each output needs a file of its own.")
    for path in outputs:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to write in.")
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(f"The folder {str(path.parent)!r} cannot be written in.")
        if path.is_dir():
            raise IsADirectoryError(f"The output {str(path)!r} is a folder. Name a file.")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(
                f"The output {str(path)!r} is part of the input. Choose another place."
            )
