import io
import time

from timeflow import progress
from timeflow.progress import logged, logger, progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def line(self):
        return self.getvalue().rpartition("\r")[2]

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.line:
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.005)


def test_the_innermost_wait_has_the_line_and_none_leaves_one(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_DELAY", 0.01)
    monkeypatch.setattr(progress, "_TICK", 0.01)
    with logged("a tool"):
        terminal.wait_for("Running a tool: 00:")
        with progress_bar("A part", 4) as bar:
            bar.update()
            terminal.wait_for("1/4")
        terminal.wait_for("Running a tool")
        before = len(terminal.getvalue())
        logger.warning("A message")
        assert "\r     " in terminal.getvalue()[before:]
    assert "\n" not in terminal.getvalue()
    assert terminal.line == ""


def test_a_pipe_gets_no_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr", pipe := io.StringIO())
    monkeypatch.setattr(progress, "_DELAY", 0)
    with progress_bar("A part", 4) as bar:
        bar.update()
    assert pipe.getvalue() == ""
