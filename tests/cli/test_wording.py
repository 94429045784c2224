import pytest

from timeflow import report
from timeflow.cli._journal import Journal
from timeflow.cli._main import _parser
from timeflow.cli._output import finished_page
from timeflow.cli._wording import reworded
from timeflow.ordering.tree.links import _MESSAGES

OPTIONS = _parser().parse_args(["run", "in", "--out", "out"])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('tf.tl.pseudotime(ignore="cell cycle") keeps it', '--ignore "cell cycle" keeps it'),
        ("tf.pp.align(adata, batch_key='day') removes it", "--batch-key day removes it"),
        ("Set checks= or cuts= in tf.pp.clean.", "Set --cleaning-checks or --cuts."),
        ("Pass use_raw=True, or rng=.", "Pass use_raw=True, or --seed."),
    ],
)
def test_arguments_become_the_options_that_the_command_has(message, expected):
    assert reworded(message, OPTIONS) == expected


def test_doubts_name_options_in_the_terminal_and_in_the_report(capsys):
    journal = Journal([], False, OPTIONS)
    for message in _MESSAGES.values():
        journal.warn(message)
    page = finished_page("", "", [report.doubt_section(_MESSAGES.values())], OPTIONS, journal)
    for shown in (capsys.readouterr().err, page.html()):
        assert shown.count("For a cycle, pass --loop.") == 2
        assert "tf." not in shown
