"""Order a simulated bone marrow, to see what a run gives."""

import argparse

import timeflow as tf
from timeflow.cli import _run
from timeflow.cli._journal import Journal
from timeflow.cli._output import add_output
from timeflow.cli._results import Results

_ORDERING = ["--root", "CD34 high, CD38 low", "--stage-key", "stage"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    add_output(parser, default="timeflow-demo")
    parser.add_argument("--cells", type=int, default=20_000, metavar="N", help="default: 20000")


def execute(options: argparse.Namespace, journal: Journal) -> None:
    """Simulate, then do as ``timeflow run`` does."""
    ordering = argparse.ArgumentParser()
    _run.add_ordering(ordering)
    ordering.parse_args(_ORDERING, options)
    results = Results.plan(options, {})
    with journal.step("Simulating"):
        adata = tf.datasets.simulated_marrow(options.cells)
        tf.pp.scale(adata)
    _run.order(adata, options, journal)
    _run.publish(adata, "TimeFlow report on a simulated bone marrow", options, results, journal)
