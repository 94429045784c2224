"""Measure the figures of docs/evidence, page by page. Run it on an idle machine: it takes a few hours.

Each command's output goes to a file of its own under evidence/. One that needs a missing peer or a GPU fails,
and is listed at the end.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tasks import data_folder, timed

HERE = Path(__file__).parent
PAGES = {
    "ordering": [
        *("untuned", "ordering --quick", "ablation", "milestones", "stability", "simulated", "density"),
        *("lineages simulated real truth recurrence root", "lineages rivals"),
    ],
    "doubts": ["doubts"],
    "preparation": [
        *(f"cleaning {part}" for part in ("removal", "ordering", "study", "duplicates", "files")),
        *("gating counts roots many", "alignment volunteers gains", "alignment stains", "background"),
        "files_to_order",
    ],
    "trends": ["trends accuracy coverage tree", "genes tree errors", "pancreas"],
    "cohorts": ["cohort_tests", "cohort_projection halves novelty transfer"],
    "delorean": ["delorean_accuracy", "delorean_speed", "delorean_baseline"],
    "speed": [
        *("speed", "speed ten-million", "explorer", "reading", "cleaning speed", "cleaning many"),
        *("gating speed", "alignment speed", "lineages speed", "trends cytometry", "genes ordering speed"),
        *("genes tradeseq scfates", "cohort_projection speed throughput memory cohort", "devices"),
    ],
}


def measure(command, folder):
    script, *arguments = command.split()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{command.replace(' ', '_')}.txt").open("w") as output:
        program = [sys.executable, "-u", HERE / f"{script}.py", *arguments]
        seconds, done = timed(subprocess.run, program, stdout=output, stderr=subprocess.STDOUT)
    print(f"{command}: {'failed' if done.returncode else 'done'} in {seconds:.0f} s", flush=True)
    return not done.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help=f"some of {list(PAGES)}; by default, all")
    parser.add_argument("--out", type=Path, default=Path("evidence"))
    options = parser.parse_args()
    data_folder()
    commands = [(own, options.out / page) for page in options.pages or PAGES for own in PAGES[page]]
    if failed := [command for command, folder in commands if not measure(command, folder)]:
        sys.exit(f"These failed, and their files in {options.out} say why: {', '.join(failed)}")
