"""Tables and files in, one fit for each group of rows out.

In the order in which a call passes through them:

=============== ===================================================================================
``call``        ``fit_table`` and ``fit_to_file``
``fitting``     checks the call, and later fits each batch as it asks
``selection``   the columns that the call names, and their roles
``sources``     finds the files; ``structured``, ``text`` and ``header`` read each kind as rows
``layouts``     gives each of those columns its role, in a long, nested or wide table
``query``       one SQL query with a row for each point, out of ``columns`` and their ``notation``,
                which ``database`` runs
``plates``      measures the controls and blanks, if y is to be normalised
``batches``     cuts the points into batches of whole curves
``run``         takes the batches through the fit, here or on a Dask cluster
``tabulation``  lays each batch's result out as tables
``checkpoint``  keeps the finished parts, which ``writers`` join into the output
=============== ===================================================================================
"""

from jaxfit.catalog.call import fit_table, fit_to_file

__all__ = ["fit_table", "fit_to_file"]
