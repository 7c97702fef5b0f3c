"""Opens the gate's report in Firefox, at the widths of a phone and of a desktop.

Usage, with the Python of `tools/env/install browser`: page_test.py RESULTS [PICTURE.png]
RESULTS are this tree's, and pass on cpu, emulated and simulated. The picture is the top of their report.
"""

import html
import json
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from urllib.parse import unquote, urlparse

from selenium import webdriver
from selenium.webdriver.common.by import By

ROOT = Path(__file__).resolve().parents[2]
RESULTS, *PICTURE = sys.argv[1:]
PHONE, DESKTOP = 360, 1100
MARKUP = "<img src=x onerror=\"document.title='ran'\"> " + "long" * 60


def fail_on_simulated(file: Path, reason: str) -> None:
    def changed(match: re.Match[str]) -> str:
        record = json.loads(html.unescape(match[1]))
        if record["backend"] == "simulated":
            record |= {"status": "regressed", "reason": reason, "parts_at": 20}
        return f'name="ampguard" value="{html.escape(json.dumps(record))}"'

    file.write_text(re.sub('name="ampguard" value="([^"]*)"', changed, file.read_text()))


class Page(unittest.TestCase):
    browser: webdriver.Firefox
    folder: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="a page #")))
        gate = [str(ROOT / "tools/gate"), "--require=cpu,emulated,simulated"]
        subprocess.run([*gate, "--results", RESULTS, "--out", cls.folder / "pass"], check=True)
        broken = cls.folder / "results"
        shutil.copytree(RESULTS, broken, copy_function=shutil.copyfile)
        for file in broken.glob("cases/scaler/*/test.xml"):
            fail_on_simulated(file, f"it threw: {MARKUP}")
        fail_on_simulated(broken / "cases/golden/lstm/test.xml", "the run parts from its recording")
        earlier = [cls.folder / "pass/verdict.json"] * 12
        subprocess.run([*gate, "--results", broken, "--history", *earlier, "--out", cls.folder / "block"], check=False)

        options = webdriver.FirefoxOptions()
        options.add_argument("--headless")
        options.binary_location = f"{sys.prefix}/bin/FirefoxApp/firefox"
        options.enable_bidi = True
        options.set_preference("network.dns.disabled", True)
        options.set_preference("network.proxy.type", 0)
        service = webdriver.FirefoxService(f"{sys.prefix}/bin/geckodriver", env={"LD_LIBRARY_PATH": f"{sys.prefix}/lib", "HOME": str(cls.folder)})
        cls.browser = cls.enterClassContext(webdriver.Firefox(options, service))

    def show(self, name: str, width: int) -> None:
        self.browser.get((self.folder / name / "report.html").as_uri())
        size = {"width": width, "height": 720}
        self.browser.browsing_context.set_viewport(context=self.browser.current_window_handle, viewport=size)

    def measure(self, side: str) -> int:
        return self.browser.execute_script(f"return document.documentElement.scroll{side}")

    def test_a_pass_is_short_and_begins_with_its_facts(self) -> None:
        self.show("pass", DESKTOP)
        self.assertLess(self.measure("Height"), 1500)
        facts = self.browser.find_element(By.TAG_NAME, "dl")
        self.assertRegex(facts.text, r"(?s)Date\s+20.*Duration\s+\d.*LibTorch 2\..*Logs")
        self.assertLess(facts.rect["y"], 200)
        self.assertFalse(any(plot.is_displayed() for plot in self.browser.find_elements(By.TAG_NAME, "svg")[:5]))
        for path in PICTURE:
            self.browser.save_screenshot(path)

    def test_nothing_is_wider_than_a_phone_even_when_unfolded(self) -> None:
        for name in ("pass", "block"):
            self.show(name, PHONE)
            self.browser.execute_script("for (const fold of document.querySelectorAll('details')) fold.open = true")
            self.assertLessEqual(self.measure("Width"), PHONE)

    def test_a_block_leads_with_its_causes(self) -> None:
        self.show("block", PHONE)
        causes = self.browser.find_elements(By.CLASS_NAME, "cause")
        self.assertEqual(len(causes), 2)
        self.assertLess(causes[0].rect["y"], 600)
        self.assertRegex(causes[0].text, r"^\d+ cases: regressed on simulated")
        self.assertIn(MARKUP, causes[0].text)
        self.assertEqual(self.browser.title, "ampguard: block")
        log = causes[0].find_element(By.LINK_TEXT, "Log").get_attribute("href") or ""
        self.assertTrue(Path(unquote(urlparse(log).path)).is_file())

        causes[1].find_element(By.PARTIAL_LINK_TEXT, "golden/lstm").click()
        case = self.browser.find_element(By.ID, "golden/lstm")
        self.assertIn("they part at step 20", case.text)
        self.assertEqual([plot.is_displayed() for plot in case.find_elements(By.TAG_NAME, "svg")], [True] * 3)
        self.assertEqual(len(case.find_elements(By.XPATH, "../summary/span[contains(@class, 'mark')]")), 12)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
