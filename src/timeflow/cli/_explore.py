"""Start an explorer, from the command line or from Python, that saves as ``run`` and ``delorean`` do."""

from __future__ import annotations

import os
import sys
import threading
import webbrowser
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timeflow as tf
from timeflow import explorer, recipe
from timeflow.cli._delorean import write_course
from timeflow.cli._journal import Journal
from timeflow.cli._options import EXPLORED
from timeflow.cli._output import REPORT, Results
from timeflow.cli._run import analysis_of, write_snapshot

if TYPE_CHECKING:
    from anndata import AnnData


def explore_files(options: Namespace, journal: Journal) -> None:
    """See the cells in a browser, draw the root, and correct the tree by eye.

    It takes the options of run and of delorean, as the choices to start from. Ctrl-C ends it.
    """
    running, session = _start(analysis_of(options), options, journal.arguments)
    _serve(running, session, browser=options.browser)


def explore(
    adata: AnnData,
    recipe: tf.Recipe | str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] = EXPLORED,
    overwrite: bool = False,
    port: int = 0,
    browser: bool | None = None,
    block: bool | None = None,
    **choices: Any,
) -> explorer.Explorer:
    """See the cells in a page, draw the root, and correct the tree by eye. This needs the extra ``explore``.

    Parameters
    ----------
    adata
        Any cells: raw events, counts, prepared values or an ordering. The explorer works on a copy.
    recipe
        The choices to start from: a :class:`Recipe`, its file, or the folder of a run.
    out
        The folder into which the page's Save writes what ``timeflow run`` would.
    overwrite
        Replace earlier results there.
    port
        The port on this machine. By default any free one.
    browser
        Whether to open a browser. By default one opens, except in a notebook, which shows the page itself.
    block
        Whether to wait for Ctrl-C. By default a script waits, and a notebook or a prompt does not.
    choices
        Further fields of a :class:`Recipe`, such as ``root=`` or ``capture_key=``.

    Returns
    -------
    The explorer, with its ``url``, its present ``adata`` and ``recipe``, and ``close()``.

    Examples
    --------
    >>> marrow = tf.datasets.simulated_marrow(500, n_lineages=1)
    >>> explorer = tf.explore(marrow, root="CD34 high, CD38 low", block=False)  # doctest: +SKIP
    >>> tf.get.lineages(explorer.adata)  # doctest: +SKIP
    """
    start = recipe if isinstance(recipe, tf.Recipe) else tf.Recipe.load(recipe) if recipe else tf.Recipe()
    options = Namespace(out=Path(out), overwrite=overwrite, figures=None, port=port)
    running, session = _start(tf.recipe.Analysis(adata, start.replace(**choices)), options, ["tf.explore"])
    in_notebook = "ipykernel" in sys.modules
    waits = not (in_notebook or hasattr(sys, "ps1")) if block is None else block
    _serve(running, session, browser=not in_notebook if browser is None else browser, block=waits)
    return running


def _start(
    analysis: recipe.Analysis, options: Namespace, arguments: list[str]
) -> tuple[explorer.Explorer, explorer.Session]:
    serve = explorer.Explorer  # Its import says if Bokeh is missing.
    options.out = options.out.expanduser().absolute()  # A notebook may change its folder.
    session = explorer.Session(analysis, partial(_save, options, arguments))
    return serve(session, options.port), session


def _serve(
    running: explorer.Explorer, session: explorer.Session, *, browser: bool, block: bool = True
) -> None:
    if block or "ipykernel" not in sys.modules:
        print(running.url, flush=True)
    try:
        opened = session.open()
        if browser:
            webbrowser.open(running.url)
        opened.result()
    except BaseException:
        running.close()
        raise
    if block:
        _wait()
        if session.has_unsaved_changes and sys.stdin.isatty():
            print("There are unsaved changes. Save them in the page, or press Ctrl-C again.", file=sys.stderr)
            _wait()
        running.close()


def _wait() -> None:
    with suppress(KeyboardInterrupt):
        while not threading.Event().wait(1):  # On Windows, a wait without a limit ignores Ctrl-C.
            pass


def _save(
    options: Namespace,
    arguments: list[str],
    analysis: recipe.Analysis,
    warnings: list[str],
    seconds: dict[str, float],
    overwrite: bool,
) -> str:
    command, write = ("delorean", write_course) if analysis.recipe.capture_key else ("run", write_snapshot)
    # The choices that were typed are in the recipe, unless the page has changed them.
    own = {name: vars(options).get(name) for name in ("out", "figures", "recipe", "sample_sheet")}
    own = (
        dict.fromkeys(vars(options).keys() - {"command", "overwrite"}) | own
    )  # The report's advice names them.
    options = Namespace(**own, command=command, overwrite=overwrite or options.overwrite)
    journal = Journal(arguments, quiet=True)
    journal.warnings, journal.seconds = list(warnings), dict(seconds)
    try:
        write(Results(options, analysis, journal), analysis, options, journal)
    except FileExistsError as error:
        cure = "Tick “Replace earlier results”, and save again."
        raise FileExistsError(
            str(error).replace("Choose another --out, or pass --overwrite.", cure)
        ) from None
    return f"Saved. Open {options.out / REPORT}"
