"""The report as its reader meets it, in headless Chromium."""

import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

import jaxfit
from jaxfit import models
from jaxfit.plot.report import Report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")]
FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync window-size=1440,1100"""
MARKUP = [
    "</script><b>bold</b>",
    "<img src=x onerror=alert(1)>",
    '<a href="x">R&amp;D</a>',
    "%{x}<br>$a_1$<extra>",
    "<!--<script>",
]
DOSE = np.r_[0, np.geomspace(0.01, 100, 11)]
EC50 = np.geomspace(0.1, 10, 20)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["no-sandbox"] * as_root:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path

    def load(self, report):
        self.path.write_text(report.html(), encoding="utf-8")
        self.browser.get(self.path.as_uri())
        self.until(lambda: self.find("body").get_attribute("aria-busy") == "false")

    def until(self, condition):
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def type(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)

    def column(self, name, table="#table"):
        place = self.texts(f"{table} th").index(
            self.heading(name, table).get_property("textContent")
        )
        return self.texts(f"{table} td:nth-child({place + 1})")

    def heading(self, name, table="#table"):
        return self.find(f"{table} th:has([aria-label='Filter on {name}'])")

    def sort(self, name):
        self.heading(name).find_element(By.TAG_NAME, "button").click()

    def plotted(self, selector, part="data"):
        return self.browser.execute_script(f"return arguments[0].{part}", self.find(selector))

    def traces(self, symbol):
        """Those of the open picture's main axes that have this marker."""
        main = [trace for trace in self.plotted("#curve") if trace.get("yaxis") == "y"]
        return [trace for trace in main if trace["marker"].get("symbol") == symbol]

    def point_at(self, selector):
        target = self.find(selector)
        self.browser.execute_script("document.getElementById('explorer').scrollIntoView()")
        return ActionChains(self.browser).move_to_element(target).pause(0.2)


@pytest.fixture
def page(browser, tmp_path):
    """Whatever a test does, the console must stay empty and the page must ask for nothing."""
    browser.get("about:blank")
    browser.get_log("performance")
    yield Page(browser, tmp_path / "report.html")
    assert browser.get_log("browser") == []
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    asked = {e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")}
    assert asked == {(tmp_path / "report.html").as_uri()}


@pytest.fixture(scope="module")
def screen():
    """20 drugs that kill, and 10 that do nothing."""
    names = [f"drug {i}" for i in range(25)] + MARKUP
    mean = np.vstack([models.hill(DOSE, 1, 0, EC50[:, None], 1), np.ones((10, 12))])
    y = np.random.default_rng(0).normal(mean, 0.003)
    table = {"name": np.repeat(names, 12), "dose": np.tile(DOSE, 30), "y": y.ravel()}
    fits = jaxfit.fit_table(models.hill, table, x="dose", y="y", by="name").derive("ic50")
    labels = {"xlabel": MARKUP[0], "ylabel": MARKUP[2]}
    report = Report(MARKUP[1], fdr=0.05, min_effect=0.2, normalized=True, **labels)
    report.add(fits)
    counts = dict.fromkeys(["n_control", "n_blank", "control", "blank"], (8, 8, 8))
    report.add_plates({"plate": MARKUP[:3], **counts, "z_prime": [0.8, np.nan, -0.25]})
    return report


def test_search_sort_and_filter(page, screen):
    page.load(screen)
    assert page.texts("#table .tools span") == ["1 to 12 of 30 curves"]
    page.sort("ic50")
    assert page.column("name") == [f"drug {i}" for i in range(12)]
    np.testing.assert_allclose([*map(float, page.column("ic50"))], EC50[:12], rtol=0.05)
    page.find("#table .tools button:nth-child(2)").click()
    assert page.column("name")[:8] == [f"drug {i}" for i in range(12, 20)]

    page.type("#search", "DRUG 2")
    page.sort("name")
    page.sort("name")
    assert page.column("name") == [f"drug {i}" for i in (24, 23, 22, 21, 20, 12, 2)]
    Select(page.find("[aria-label='Filter on call']")).select_by_visible_text("down")
    assert page.column("name") == ["drug 12", "drug 2"]
    page.type("[aria-label='Filter on ic50']", "< 1")
    assert page.column("name") == ["drug 2"]
    page.until(lambda: len(page.texts("#scatter .scatterlayer .point")) == 1)
    page.point_at("#scatter .scatterlayer .point").click().perform()
    page.until(lambda: page.texts("#title") == ["drug 2"])

    assert page.column("plate", "#plates") == [MARKUP[2], MARKUP[0], MARKUP[1]]
    assert page.column("z_prime", "#plates") == ["-0.250", "0.800", ""]


def test_open_and_overlay(page, screen):
    page.load(screen)
    page.sort("ic50")
    page.find("#table tbody tr:nth-child(4) td:nth-child(2)").click()
    assert page.texts("#title") == ["drug 3"]
    [dots] = page.traces(None)
    np.testing.assert_allclose(dots["y"], models.hill(DOSE, 1, 0, EC50[3], 1), atol=0.015)
    np.testing.assert_allclose(dots["x"][1:], DOSE[1:], rtol=1e-4)
    mark = next(trace for trace in page.plotted("#curve") if "IC50" in str(trace.get("text")))
    np.testing.assert_allclose([mark["x"][1], mark["y"][1]], [EC50[3], 0.5], rtol=0.05)
    ActionChains(page.browser).send_keys(Keys.DOWN).perform()
    assert page.texts("#title") == ["drug 4"]

    common = page.plotted("#curve", "layout.yaxis.range")
    page.type("#search", "drug 22" + Keys.ENTER)
    assert page.texts("#title") == ["drug 22"]
    assert page.plotted("#curve", "layout.yaxis.range") == common
    page.find("#common").click()
    assert np.ptp(page.plotted("#curve", "layout.yaxis.range")) < 0.1 < 1 < np.ptp(common)

    page.type("#search", "")
    for row in 1, 9:
        page.find(f"#table tbody tr:nth-child({row}) input").click()
    assert page.texts("#curve .legendtext") == ["drug 0", "drug 8"]
    assert len({trace["marker"]["color"] for trace in page.traces(None)}) == 2
    page.find("#clear").click()
    assert page.texts("#title") == ["drug 8"]

    card = page.find(".small[data-row]")
    page.browser.execute_script("arguments[0].scrollIntoView()", card)
    page.until(lambda: page.texts(".small[data-row] .point"))
    card.click()
    assert page.texts("#title") == page.texts("figure:has([data-row]) b")[:1]


def test_users_text_stays_text(page, screen):
    page.load(screen)
    assert page.texts("h1") == [page.browser.title] == [MARKUP[1]]
    page.type("#search", "<")
    page.find("#overlay").click()
    assert {*page.column("name")} == {*page.texts("#curve .legendtext")} == {*MARKUP}
    assert page.texts("#curve .xtitle, #curve .ytitle") == [MARKUP[0], MARKUP[2]]
    page.type("#search", "extra")
    page.until(lambda: len(page.texts("#scatter .scatterlayer .point")) == 1)
    page.point_at("#scatter .scatterlayer .point").perform()
    page.until(lambda: page.texts("#scatter .hovertext text") == [MARKUP[3]])
    assert not page.texts("img, svg a, tspan[style*=bold]")


def test_folded_bands_fitted_together_with_a_limit_and_a_clipped_point(page):
    def wave(t, mean, period):
        return mean + 0.3 * jnp.sin(2 * np.pi * t / period)

    random = np.random.default_rng(0)
    t = np.sort(random.uniform(0, 20, (4, 30)))
    mag = random.normal(wave(t, np.c_[[17, 16, 19, 18]], 4), 0.02)
    mag[0, 3] += 0.5
    limit = np.arange(120) == 40
    mag[1, 10] -= 0.1
    table = {"star": np.repeat(["A", "B"], 60), "band": np.repeat([*"grgr"], 30), "limit": limit}
    table |= {"t": t.ravel(), "mag": mag.ravel()}
    options = {"by": ["star", "band"], "shared": ["period"], "share_within": "star", "clip": 5}
    options |= {"sigma": 0.02, "lower_limit": "limit", "p0": [17, 4]}
    report = Report(fold=True, invert_y=True)
    report.add(jaxfit.fit_table(wave, table, x="t", y="mag", **options))
    page.load(report)

    page.find("#table tbody td:nth-child(2)").click()
    assert page.texts("#title") == ["A: 2 curves fitted together"]
    assert page.texts("#curve .legendtext") == ["g", "r"]
    assert page.texts("#curve .xtitle") == ["phase"]
    bottom, top = page.plotted("#curve", "layout.yaxis.range")
    assert bottom > 17.3 and top < 15.7
    [cross], [arrow] = page.traces("x-thin-open"), page.traces("triangle-down")
    np.testing.assert_allclose(cross["y"], [mag[0, 3]], atol=1e-3)
    np.testing.assert_allclose(arrow["x"], [(t[1, 10] - t[0, 0]) / 4 % 1], atol=0.01)
    bar = arrow["y"][0] - arrow["error_y"]["arrayminus"][0]
    assert bar == pytest.approx(mag[1, 10], abs=1e-3)

    Select(page.find("#with")).select_by_visible_text("with the same band")
    assert page.texts("#curve .legendtext") == ["A", "B"]


def test_curves_with_no_points_or_no_fit(page):
    x = np.linspace(0, 2, 20)
    fits = jaxfit.fit(models.line, x, [np.nan * x, x**2, np.where(x == 0, 1, np.nan)])
    for result, points in (fits, [0, 20, 1]), (fits.without_data(), [0, 0, 0]):
        report = Report()
        report.add(result)
        page.load(report)
        for row, count in enumerate(points, 1):
            page.find(f"#table tbody tr:nth-child({row}) td:nth-child(2)").click()
            assert sum(len(trace["x"]) for trace in page.traces(None)) == count
        assert "Fewer points than free parameters." in page.find("#facts").text
