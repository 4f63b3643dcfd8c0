"""The size of a report of 5,000 curves, and how long it takes to build and to open in Chromium."""

import os
import shutil
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

import jaxfit
from jaxfit import models
from jaxfit.plot.report import Report

FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync window-size=1440,1100"""


def seconds_to_open(path):
    """From asking for the page until its table and plots are drawn, in a fresh browser."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["no-sandbox"] * as_root:
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get(path.as_uri())
        script = "return document.body.ariaBusy === 'false' && performance.now() / 1000"
        return WebDriverWait(browser, 60, 0.05).until(lambda _: browser.execute_script(script))


def main():
    warnings.simplefilter("ignore", jaxfit.FitWarning)
    random, dose = np.random.default_rng(0), np.repeat(np.r_[0, np.geomspace(0.1, 1e4, 11)], 3)
    floor, ec50 = random.uniform(0, 1, (5000, 1)), random.lognormal(4, 2, (5000, 1))
    y = random.normal(models.hill(dose, 1, floor, ec50, 1), 0.05)
    for call in "first", "second":
        started = time.perf_counter()
        result = jaxfit.fit(models.hill, dose, y).derive("ic50")
        fitted = time.perf_counter()
        report = Report(fdr=0.05, normalized=True)
        report.add(result)
        page = report.html().encode()
        built = time.perf_counter()
        print(f"{call} call: fit {fitted - started:.1f} s, report {built - fitted:.1f} s")
    with TemporaryDirectory() as folder:
        (path := Path(folder, "report.html")).write_bytes(page)
        print(f"{len(page) / 1e6:.1f} MB, open in {seconds_to_open(path):.1f} s")


if __name__ == "__main__":
    main()
