"""A simulated supernova survey, from Parquet to a table and a report.

Saves survey.parquet, fits.csv, report.html and survey.png. The command gives the same table and
report:

    jaxfit fit survey.parquet --model bazin --x mjd --y flux --sigma flux_err --by object \\
        --fix baseline=0 --derive t_peak --report report.html -o fits.csv
"""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxfit
from jaxfit import models
from jaxfit.plot.report import Report

random = np.random.default_rng(0)
objects, visits = 2000, 24
t0 = random.uniform(60_000, 60_365, (objects, 1))
amplitude, rise, fall = random.uniform([300, 2, 15], [1000, 5, 40], (objects, 3)).T[..., None]
mjd = t0 + np.linspace(-20, 70, visits) + random.uniform(-2, 2, (objects, visits))
flux = random.normal(models.bazin(mjd, amplitude, 0, t0, rise, fall), 15)
flux[random.random(flux.shape) < 0.1] = np.nan  # clouds
flux[0, 3:] = np.nan  # one object that was lost after three visits

names = np.repeat([f"SN{number:04}" for number in range(objects)], visits)
points = {"object": names, "mjd": mjd.ravel(), "flux": flux.ravel(), "flux_err": 15.0}
pd.DataFrame(points).to_parquet("survey.parquet")

# No starting values are needed. The lost object gets a status, and the call one warning.
columns = {"x": "mjd", "y": "flux", "sigma": "flux_err", "by": "object"}
fits = jaxfit.fit_table(models.bazin, "survey.parquet", **columns, fixed={"baseline": 0})
fits = fits.derive("t_peak")
table = fits.to_pandas()
table.to_csv("fits.csv", index=False)
print(table[["object", "t_peak", "t_peak_err", "fall", "fall_err", "status"]].head())

labels = {"xlabel": "MJD", "ylabel": "flux (µJy)"}
report = Report("A simulated survey", **labels)
report.add(fits)
Path("report.html").write_text(report.html(), encoding="utf-8")
fits.plot(limit=8, **labels).savefig("survey.png")
