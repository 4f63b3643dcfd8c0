"""Ordinary least squares with its two bands, and a Poisson GLM. Saves regression.png.

The diabetes data (Efron, Hastie, Johnstone & Tibshirani 2004) come with scikit-learn, which this
needs. The mutation counts are simulated.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import jaxfit


def design(name, values):
    """`fit_linear` adds no intercept, and names the coefficients after the columns."""
    return pd.DataFrame({"intercept": 1.0, name: values})


def draw(ax, fit, name, x, y):
    grid = np.linspace(x.min(), x.max(), len(x))
    rows = design(name, grid)
    ax.fill_between(grid, *fit.band(rows, kind="prediction"), alpha=0.15, label="95% of new points")
    ax.fill_between(grid, *fit.band(rows), color="C0", alpha=0.4, label="95% for the mean")
    ax.plot(grid, fit.predict(rows))
    ax.plot(x, y, "k.", markersize=4)
    ax.legend(loc="upper left")


patients = load_diabetes(as_frame=True, scaled=False).frame
ols = jaxfit.fit_linear(design("bmi", patients.bmi), patients.target)
print(ols.summary())

# A count's variance is its mean. With the identity link, the slope is in mutations per year.
random = np.random.default_rng(0)
age = random.uniform(18, 45, 78)
mutations = random.poisson(4 + 2 * age)
glm = jaxfit.fit_linear(design("age", age), mutations, family="poisson", link="identity")
print(f"\n{glm.params['age']:.2f} ± {glm.stderr['age']:.2f} mutations a year; the truth is 2.")
print(f"The deviance is {glm.chi2:.1f} on {glm.dof} degrees of freedom.")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
draw(left, ols, "bmi", patients.bmi, patients.target)
left.set(title="Diabetes: least squares", xlabel="body mass index", ylabel="progression in a year")
draw(right, glm, "age", age, mutations)
right.set(title="Simulated counts: Poisson GLM", xlabel="father's age", ylabel="new mutations")
figure.savefig("regression.png")
