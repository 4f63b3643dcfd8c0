"""Times jaxfit beside its peers, in one run. Run nothing else meanwhile."""

import argparse
import os
import warnings
from tempfile import TemporaryDirectory

import jaxfit
from benchmarks import cold, matrix, peers, standard
from benchmarks.timing import describe_machine

PARTS = {"standard": standard, "peers": peers, "matrix": matrix, "cold": cold}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--quick", action="store_true", help="smaller batches")
parser.add_argument("--chart", metavar="FILE.png", help="draw the standard workloads")
arguments = parser.parse_args()

warnings.simplefilter("ignore", jaxfit.FitWarning)
os.environ["JAXFIT_CACHE_DIR"] = (empty := TemporaryDirectory()).name  # so that first calls compile
describe_machine()
for name in arguments.parts or PARTS:
    found = PARTS[name].main(arguments.quick)
    if name == "standard" and arguments.chart:
        standard.chart(found, arguments.chart)
