"""What least squares assumes, and what to do when that is untrue. Saves assumptions.png.

The data are Table 1 of Hogg, Bovy & Lang 2010, arXiv:1008.4686. Its first four points are outliers.
"""

import matplotlib.pyplot as plt
import numpy as np

import jaxfit
from jaxfit import models

# fmt: off
x = np.array([201, 244, 47, 287, 203, 58, 210, 202, 198, 158,
              165, 201, 157, 131, 166, 160, 186, 125, 218, 146])
y = np.array([592, 401, 583, 402, 495, 173, 479, 504, 510, 416,
              393, 442, 317, 311, 400, 337, 423, 334, 533, 344])
sigma = np.array([61, 25, 38, 15, 21, 15, 27, 14, 30, 16,
                  14, 25, 52, 16, 34, 31, 42, 26, 16, 22])
# fmt: on
good = slice(4, None)
grid = np.linspace(0, 300, 20)

figure, axes = plt.subplots(2, 3, figsize=(13, 8), sharex=True, sharey=True, layout="constrained")
direction, weights, shape, outliers, clipping, mixture = axes.flat


def draw(ax, label, fit):
    label = f"{label}: slope {fit.params['slope']:.2f} ± {fit.stderr['slope']:.2f}"
    print(label)
    ax.plot(grid, fit.predict(grid), label=label)


# All of the error is in y, so exchanging the axes gives another line.
forward = jaxfit.fit(models.line, x[good], y[good])
backward = jaxfit.fit(models.line, y[good], x[good])
draw(direction, "y on x", forward)
heights = np.linspace(0, 700, 20)
inverse = 1 / backward.params["slope"]
direction.plot(backward.predict(heights), heights, label=f"x on y: slope {inverse:.2f}")

# Every point is equally good, unless sigma says otherwise.
weighted = jaxfit.fit(models.line, x[good], y[good], sigma[good])
draw(weights, "unweighted", forward)
draw(weights, "weighted", weighted)

# The model is right. A quadratic always fits better, so ask whether it does by more than chance.
quadratic = jaxfit.fit(models.polynomial(2), x[good], y[good], sigma[good])
p_value = jaxfit.compare(weighted, quadratic).p_value
draw(shape, "line", weighted)
shape.plot(grid, quadratic.predict(grid), label=f"quadratic: p = {p_value:.2f} against the line")

# The noise is Gaussian. Four points that are not can halve the slope.
everything = jaxfit.fit(models.line, x, y, sigma)
draw(outliers, "without the first four", weighted)
draw(outliers, "all points", everything)

# Clipping depends on the threshold, and on sigma being right.
clipped = {
    "5σ": jaxfit.fit(models.line, x, y, sigma, clip=5),
    "7σ": jaxfit.fit(models.line, x, y, sigma, clip=7),
    "5σ, errors doubled": jaxfit.fit(models.line, x, y, 2 * sigma, clip=5),
}
for name, fit in clipped.items():
    draw(clipping, f"{name}, {fit.n_clipped} dropped", fit)

# The mixture has no threshold, and gives each point its probability of being an outlier.
posterior = jaxfit.fit_mixture(models.line, x, y, sigma)
draw(mixture, "median", posterior)
mixture.fill_between(grid, *posterior.band(grid), alpha=0.2, label="95% band")
dots = mixture.scatter(x, y, c=posterior.outlier_probability, cmap="Reds", ec="k", zorder=3)
figure.colorbar(dots, label="outlier probability")

titles = "Which axis?", "Weights", "A quadratic", "Outliers", "Clipping", "The mixture"
for ax, title, shown in zip(axes.flat, titles, [good] * 3 + [slice(None)] * 3, strict=True):
    ax.errorbar(x[shown], y[shown], sigma[shown], fmt="k.", linewidth=0.8)
    ax.set(title=title, xlabel="x", ylabel="y", xlim=(0, 300), ylim=(0, 700))
    ax.label_outer()
    ax.legend(loc="lower right", fontsize="small")
figure.savefig("assumptions.png")
