"""The HTML report, in a real browser where there is one."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import Comparison, evaluate
from eadnet.evaluation.report import write_report

MARKUP = '"><img src=x onerror="document.title=1"></table> {{ 7*7 }} 道路'

# A page around the report, which itself allows no script.
PROBE = """<iframe src="report.html" width="400"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    heading: all("h1")[0].textContent,
    names: all("#scores tbody th").map(cell => cell.textContent),
    cells: all("#confusion tbody tr").map(row => row.querySelectorAll("td").length),
    widths: all("img").map(image => image.naturalWidth),
    curves: all("polyline").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture(scope="module")
def report(street_directory, tmp_path_factory):
    segmenter = eadnet.load(size=96)
    evaluation = evaluate(segmenter, open_dataset(street_directory), "test")
    evaluation = replace(evaluation, classes=(MARKUP, *evaluation.classes[1:]))
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(Comparison({MARKUP: evaluation}, {}), segmenter, path)
    return evaluation, path


def test_the_page_needs_no_other_file(report):
    page = report[1].read_text("utf-8")
    assert {url[:16] for url in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/jpeg;"}
    assert MARKUP not in page and MARKUP in html.unescape(page)


def test_a_browser_shows_it_with_names_as_text(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs chromium on PATH")
    evaluation, path = report
    (probe := path.with_name("probe.html")).write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    run = subprocess.run(
        [browser, *flags, probe.as_uri()], capture_output=True, timeout=300, check=True
    )
    actual = json.loads(html.unescape(re.search("<body>(.*)</body>", run.stdout.decode())[1]))
    scored = evaluation.scores.scored_class_count
    assert actual["heading"].startswith(f"mIoU {evaluation.scores.miou:.2f} over {scored} of 11")
    assert actual["names"] == list(evaluation.classes)
    assert actual["cells"] == [scored] * scored
    assert actual["widths"] == [480] * 4 * 6
    assert 0 < actual["curves"] <= np.count_nonzero(evaluation.matrix.sum(1))
    assert actual["overflow"] == 0
