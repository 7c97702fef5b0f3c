"""Opens the gate's report in Firefox, at the widths of a phone and of a desktop.

These tests need a browser and real results, so pytest collects them only by name:

    "$(tools/env/install browser)/bin/pytest" --noconftest tools/ampguard_tools/gate/browser_checks.py

They take this tree's results from $GATE_RESULTS, or else from bazel-testlogs, and those have to pass on cpu, emulated and
simulated. If $GATE_PICTURE names a PNG file, the top of their report is saved there.
"""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import pytest
from selenium import webdriver  # type: ignore[import-not-found, unused-ignore]
from selenium.webdriver.common.by import By  # type: ignore[import-not-found, unused-ignore]

ROOT = Path(__file__).resolve().parents[3]
PHONE, DESKTOP = 360, 1100
MARKUP = "<img src=x onerror=\"document.title='ran'\"> " + "long" * 60


def fail_on_simulated(file: Path, reason: str, exception: str = "") -> None:
    def changed(match: re.Match[str]) -> str:
        record = json.loads(html.unescape(match[1]))
        if record["backend"] == "simulated":
            status = "wrong" if "scenario" in record else "regressed"
            record |= {"status": status, "reason": reason, "exception": exception, "parts_at": 20}
        return f'name="ampguard" value="{html.escape(json.dumps(record))}"'

    file.write_text(re.sub('name="ampguard" value="([^"]*)"', changed, file.read_text()))


@pytest.fixture(scope="module")
def reports(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The folder holds the verdicts `pass`, `block` and `loop`. The last has a baseline."""
    folder, results = tmp_path_factory.mktemp("gate") / "a page #", os.environ.get("GATE_RESULTS", ROOT / "bazel-testlogs")
    gate = [str(ROOT / "tools/gate"), "--require=cpu,emulated,simulated"]
    subprocess.run([*gate, "--results", results, "--out", folder / "pass"], check=True)
    broken = folder / "results"
    shutil.copytree(results, broken, copy_function=shutil.copyfile)
    for file in broken.glob("cases/scaler/**/test.xml"):
        fail_on_simulated(file, f"it threw: {MARKUP}", MARKUP)
    for file in broken.glob("cases/golden/lstm/**/test.xml"):
        fail_on_simulated(file, "the run parts from its recording")
    earlier = [folder / "pass/verdict.json"] * 12
    subprocess.run([*gate, "--results", broken, "--history", *earlier, "--out", folder / "block"], check=False)
    wrong = folder / "wrong loop"
    shutil.copytree(results, wrong, copy_function=shutil.copyfile)
    for file in wrong.glob("cases/loops/trainer/**/test.xml"):
        fail_on_simulated(file, f"it threw: {MARKUP}", MARKUP)
    subprocess.run(
        [*gate, "--results", wrong, "--baseline", folder / "pass/verdict.json", "--out", folder / "loop"], check=False
    )
    return folder


@pytest.fixture(scope="module")
def browser(reports: Path) -> Iterator[Any]:
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.binary_location = f"{sys.prefix}/bin/FirefoxApp/firefox"
    options.enable_bidi = True
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    variables = {"LD_LIBRARY_PATH": f"{sys.prefix}/lib", "HOME": str(reports)}
    with webdriver.Firefox(options, webdriver.FirefoxService(f"{sys.prefix}/bin/geckodriver", env=variables)) as firefox:
        yield firefox


def show(browser: Any, out: Path, width: int) -> None:
    browser.get((out / "report.html").as_uri())
    browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport={"width": width, "height": 720})


def test_a_pass_is_short_and_begins_with_its_facts(browser: Any, reports: Path) -> None:
    show(browser, reports / "pass", DESKTOP)
    assert browser.execute_script("return document.documentElement.scrollHeight") < 1500
    facts = browser.find_element(By.TAG_NAME, "dl")
    assert re.search(r"(?s)Date\s+20.*Duration\s+\d.*LibTorch 2\..*Logs", facts.text)
    assert facts.rect["y"] < 200
    assert not any(plot.is_displayed() for plot in browser.find_elements(By.TAG_NAME, "svg")[:5])
    if picture := os.environ.get("GATE_PICTURE"):
        browser.save_screenshot(picture)


@pytest.mark.parametrize("name", ["pass", "block", "loop"])
def test_nothing_is_wider_than_a_phone_even_when_unfolded(browser: Any, reports: Path, name: str) -> None:
    show(browser, reports / name, PHONE)
    browser.execute_script("for (const fold of document.querySelectorAll('details')) fold.open = true")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= PHONE


def test_a_loop_shows_what_is_wrong_and_folds_the_rest(browser: Any, reports: Path) -> None:
    show(browser, reports / "loop", PHONE)
    loop = browser.find_element(By.ID, "loops/trainer")
    assert browser.find_element(By.ID, "differences").rect["y"] < 300
    assert re.search(r"simulated 0 [1-9]\d* 0 \d", loop.text)
    assert re.search(rf"(?s)Usual fix\..*Given\..*{re.escape(MARKUP)}", loop.text)
    assert not loop.find_element(By.TAG_NAME, "li").is_displayed()
    assert not browser.find_element(By.ID, "loops/step_by_step").is_displayed()
    assert browser.title == "ampguard: block"


def test_a_block_leads_with_its_causes(browser: Any, reports: Path) -> None:
    show(browser, reports / "block", PHONE)
    causes = browser.find_elements(By.CLASS_NAME, "cause")
    assert len(causes) == 2
    assert causes[0].rect["y"] < 600
    assert re.match(r"\d+ cases: regressed on simulated", causes[0].text)
    assert MARKUP in causes[0].text
    assert browser.title == "ampguard: block"
    log = causes[0].find_element(By.LINK_TEXT, "Log").get_attribute("href")
    assert Path(unquote(urlparse(log).path)).is_file()

    causes[1].find_element(By.PARTIAL_LINK_TEXT, "golden/lstm").click()
    case = browser.find_element(By.ID, "golden/lstm")
    assert "they part at step 20" in case.text
    assert [plot.is_displayed() for plot in case.find_elements(By.TAG_NAME, "svg")] == [True] * 3
    assert len(case.find_elements(By.XPATH, "../summary/span[contains(@class, 'mark')]")) == 12
