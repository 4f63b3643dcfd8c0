"""Tables and files in, one fit per group of rows out.

The way through: `request` says which columns are wanted, `sources` presents any input as rows,
`points` flattens those, `plan` cuts them into batches of whole curves, and `job` fits a batch.
A long table of numbers in memory goes `direct` from the request to its batches.
"""

from jaxfit.catalog.table import fit_table
from jaxfit.catalog.to_file import fit_to_file

__all__ = ["fit_table", "fit_to_file"]
