"""Open a run's results in the programs that users open them in."""

import csv
import html
import json
import os
import re
import shutil
import subprocess

import pytest

# A script in a frame of its own can look at the page, which itself allows none.
PROBE = """<iframe src="report.html" width="1200" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    images: all("img").map((image) => image.naturalWidth),
    figures: all("figure").length,
    cells: all("td").map((cell) => cell.textContent),
    headings: all("h2").map((heading) => heading.textContent),
    foreign: all("b, script").length,
    deadLinks: all("a").filter((link) => !page.querySelector(link.hash)).length,
    requests: frames[0].performance.getEntriesByType("resource").map((entry) => entry.name),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


def test_the_report_in_chromium_without_a_network(results, tmp_path):
    shutil.copy(results / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom""".split()  # noqa: SIM905
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [program("chromium", "chromium-browser"), *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    page = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))

    assert page["figures"] == len(page["images"]) >= 7
    assert min(page["images"]) > 300
    assert {"<b>CD4</b>", "=1+1", "<img src=x>"} <= set(page["cells"])
    assert page["headings"][-3:] == ["Input and preprocessing", "Methods", "Steps, settings and versions"]
    assert (page["foreign"], page["deadLinks"], page["requests"], page["overflows"]) == (0, 0, [], False)


def test_the_report_refers_to_nothing_outside(results):
    text = (results / "report.html").read_text(encoding="utf-8")
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert "&lt;b&gt;CD4&lt;/b&gt;" in text
    assert "left out" not in text
    assert "sc-timeflow 0." in text


def test_names_stay_text_in_a_spreadsheet(results, tmp_path):
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = [program("soffice"), profile, "--headless", "--convert-to", "csv", "--outdir", tmp_path]
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "control.csv").write_text("sample\n=1+1\n")
    inputs = [results / "cells.csv", tmp_path / "in" / "control.csv"]
    subprocess.run([*command, *inputs], capture_output=True, check=True, timeout=300)

    def samples(name):
        with (tmp_path / name).open(encoding="latin-1", newline="") as file:
            return {row["sample"] for row in csv.DictReader(file)}

    assert samples("control.csv") == {"2"}
    assert samples("cells.csv") == {"'=1+1", "a"}
