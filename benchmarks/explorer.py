"""The explorer in Chromium on simulated FCS files, beside the tools that it calls and `timeflow run`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from everything_inputs import Inputs, Shape
from PIL import Image
from tasks import timed

import timeflow as tf

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import Tab, chromium

IMAGE = Path(__file__).parents[1] / "docs/images/explorer.png"
TIMEFLOW = [sys.executable, "-m", "timeflow"]
ROOTS = ["CD34 high, CD38 low", "CD34 high", "CD34 high, CD38 low, CD71 low", "CD34 high, CD14 low"]
MILESTONES = ["CD71 high", "CD14 high", "CD16 high"]
# What each plot's first layer holds is replaced whenever the plot changes.
SHOWN = "name => Bokeh.documents[0].get_model_by_name(name).renderers[0].data_source.data"


def peak_gigabytes(process):
    return os.wait4(process.pid, 0)[2].ru_maxrss * 1.024e-6


def until_redrawn(tab, plot, act):
    """Time an action until the browser has painted the plot anew."""
    tab.page.evaluate(f"name => {{ window.before = ({SHOWN})(name) }}", plot)

    def wait():
        act()
        tab.page.wait_for_function(f"name => ({SHOWN})(name) !== window.before", arg=plot)
        tab.page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    return timed(wait)[0]


def pressed(tab, button, cells):
    tab.type("selection", cells)
    tab.until(lambda: "No cells are selected" not in tab.value("count", "text"))
    tab.page.wait_for_timeout(500)
    seconds = until_redrawn(tab, "tree", lambda: tab.press(button))
    tab.wait("count", "No cells are selected")
    return seconds


def explored(files, out):
    """Give the seconds of each kind of change, and the server's peak of memory up to its saving."""
    server = subprocess.Popen(
        [*TIMEFLOW, "explore", files, "--no-browser", "--out", out], stdout=subprocess.PIPE
    )
    try:
        with chromium() as page:
            tab = Tab(page, server.stdout.readline().decode().strip(), patience=900)
            tab.wait("status", "Draw around the earliest cells")
            seconds = {"first root": [pressed(tab, "Root", ROOTS[0])]}
            seconds["another root"] = [pressed(tab, "Root", root) for root in [*ROOTS[1:], ROOTS[0]]]
            seconds["milestone"] = []
            for cells in MILESTONES:
                tab.choose("lineage", tab.value("lineage", "options")[0])
                seconds["milestone"].append(pressed(tab, "Milestone", cells))
            views = {"x": "channels", "color": "map", "marker": "curves"}
            for part, plot in views.items():
                seconds[f"another {part}"] = [
                    until_redrawn(tab, plot, lambda part=part, marker=marker: tab.choose(part, marker))
                    for marker in ("CD71", "CD14", "CD16")
                ]
            tab.press("Save")
            tab.wait("status", "Saved")
    finally:
        server.terminate()
    return seconds, peak_gigabytes(server)


def ordered(adata):
    """Time `pseudotime` and `lineages`, once the flow is trained."""
    tf.tl.pseudotime(adata, ROOTS[0])
    tf.tl.lineages(adata)


def measure(n_cells, folder):
    files = Inputs(Shape(n_cells), folder)["fcs"]
    run = subprocess.Popen([*TIMEFLOW, "run", files, "--root", ROOTS[0], "--out", folder / "run", "--quiet"])
    run_memory = peak_gigabytes(run)
    seconds, memory = explored(files, folder / "explored")
    adata = tf.read(files)
    for step in (tf.pp.compensate, tf.pp.clean, tf.pp.transform, tf.pp.scale, tf.tl.density):
        step(adata)
    tools = min(timed(ordered, adata.copy())[0] for _ in range(3))
    print(f"{n_cells:,} cells: pseudotime and lineages take {tools:.2f} s")
    for name, own in seconds.items():
        print(f"  {name}: median {statistics.median(own):.2f} s, at most {max(own):.2f} s")
    print(f"  memory: {memory:.2f} GB, against {run_memory:.2f} GB for run")


def figure():
    """Draw a root on the thymus, name its lineages, and photograph the page for the manual."""
    cells = tf.datasets.thymus()
    tf.pp.scale(cells)
    explorer = tf.explore(cells, browser=False, block=False)
    with chromium((1440, 760)) as page:
        tab = Tab(page, explorer.url)
        tab.wait("status", "Draw around the earliest cells")
        pressed(tab, "Root", "CD117 high, CD4 low, CD8 low")
        medians = cells.to_df().groupby(explorer.adata.obs["timeflow_lineage"], observed=True).median()
        for marker in ("CD4", "CD8"):
            tab.choose("lineage", medians.drop("shared")[marker].idxmax())
            tab.type("name", f"{marker} T")
            tab.press("Rename")
            tab.wait("legend", f"{marker} T")
        for part, marker in {"x": "CD4", "y": "CD8", "marker": "CD4"}.items():
            tab.choose(part, marker)
        page.wait_for_timeout(3_000)
        page.screenshot(path=IMAGE)
    explorer.close()
    Image.open(IMAGE).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(IMAGE, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n_cells", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--figure", action="store_true", help="draw the manual's image instead")
    if (arguments := parser.parse_args()).figure:
        sys.exit(figure())
    for n_cells in arguments.n_cells:
        with tempfile.TemporaryDirectory() as folder:
            measure(n_cells, Path(folder))
