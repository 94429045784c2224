"""What the commands may replace, and what they leave when they are stopped."""

import os
import shutil
import signal
import subprocess
import sys
import weakref

import h5py
import pytest
from cohorts import patient, reference

import timeflow as tf
from timeflow.cli import main

FIT = ["--capture-key", "hour", "--inference", "variational"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    course = tf.datasets.simulated_time_course(60, 8)
    course.to_df().assign(hour=course.obs["hour"]).to_csv(folder / "course.csv")
    assert main(["delorean", str(folder / "course.csv"), *FIT, "--out", str(folder / "fit")]) == 0
    patient(1, 300).to_df().to_csv(folder / "P1.csv", index=False)
    reference().save(folder / "healthy.tfref")
    tf.tl.project_files(folder / "P1.csv", reference(), folder / "projected")
    return folder


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    """Work in a copy of a fitted course, ``fit``, and of a projection, ``projected``."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.mark.parametrize(
    "command",
    [
        "delorean course.csv --reference fit --out fit",
        "delorean course.csv --reference link --out fit",
        "delorean course.csv --reference fit --out link",
        "delorean course.csv --capture-key hour --panel fit/cells.csv --out fit",
        "reference P1.csv --root auto --gates fit/report.html --out fit",
        "project P1.csv --reference healthy.tfref --gates projected/csv/P1.csv --out projected",
        "project projected/cells --reference healthy.tfref --out projected",
        "compare link --out fit",
    ],
)
def test_no_command_replaces_an_input(timeflow, here, command):
    (here / "link").symlink_to("fit", target_is_directory=True)
    before = contents(here)
    status, _, messages = timeflow(*command.split(), "--overwrite")
    assert status == 1
    assert "would replace the input" in messages
    assert "Reading ..." not in messages
    assert contents(here) == before


def test_a_projection_leaves_its_own_copy_of_the_reference_alone(timeflow, here):
    before = (here / "projected/reference.tfref").stat()
    assert (
        timeflow("project", "P1.csv", "--reference", "projected", "--out", "projected", "--overwrite")[0] == 0
    )
    assert (here / "projected/reference.tfref").stat().st_mtime_ns == before.st_mtime_ns


def test_a_table_that_only_looks_like_ours_is_spared(timeflow, here):
    (here / "projected/samples.csv").write_text('"file","group"\nP1,ill\n', encoding="utf-8-sig")
    before = contents(here)
    status, _, messages = timeflow("compare", "projected", "--out", "projected", "--overwrite")
    assert (status, "samples.csv is in the way, and there is no record" in messages) == (1, True)
    assert contents(here) == before


def test_another_commands_results_are_spared(timeflow, here):
    before = contents(here)
    status, _, messages = timeflow("compare", "projected", "--out", "fit", "--overwrite")
    assert (status, "is a result of timeflow delorean" in messages) == (1, True)
    assert contents(here) == before


@pytest.mark.parametrize(
    ("edited", "command"),
    [
        ("fit/cells.csv", "delorean course.csv --capture-key hour --out fit --overwrite"),
        ("projected/csv/P1.csv", "project P1.csv --reference projected --out projected --overwrite"),
        ("projected/csv/P1.csv", "project P1.csv --reference projected --out projected"),
    ],
)
def test_a_result_that_the_user_edited_is_spared(timeflow, here, edited, command):
    (here / edited).write_bytes(mine := (here / edited).read_bytes() + b"a remark\n")
    (here / "projected/cells/P1.h5ad").unlink()  # So that a resumed projection does not skip the file.
    status, _, messages = timeflow(*command.split())
    assert (status, "has changed since" in messages) == (1, True)
    assert (here / edited).read_bytes() == mine


def test_commands_share_a_folder_and_replace_their_own_results(timeflow, here):
    for command in 2 * ["project P1.csv --reference healthy.tfref", "compare projected --markers CD34"]:
        status, _, messages = timeflow(*command.split(), "--out", "projected", "--overwrite")
        assert status == 0, messages


def test_a_projection_that_stopped_before_its_summary_resumes(here):
    (here / "projected/summaries/P1.tfsum").unlink()
    assert tf.tl.project_files("P1.csv", reference(), "projected")["status"].tolist() == ["projected"]


def interrupt_a_finaliser():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


def interrupt_a_library_that_raises_another_error():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise RuntimeError("The file could not be closed.") from None


@pytest.fixture(params=[interrupt_a_finaliser, interrupt_a_library_that_raises_another_error])
def ctrl_c(request, monkeypatch):
    """Press Ctrl-C while an h5ad file is written, where the exception does not get through."""
    usual, create = signal.signal(signal.SIGINT, signal.default_int_handler), h5py.Group.create_dataset

    def interrupted(*arguments, **options):
        request.param()
        return create(*arguments, **options)

    monkeypatch.setattr(h5py.Group, "create_dataset", interrupted)
    yield
    signal.signal(signal.SIGINT, usual)


def test_ctrl_c_while_writing_leaves_the_old_results(timeflow, here, ctrl_c):
    before = contents(here)
    status, _, messages = timeflow("delorean", "course.csv", *FIT, "--out", "fit", "--overwrite")
    assert (status, messages.splitlines()[-2:]) == (130, ["Writing ...", "timeflow: interrupted."])
    assert contents(here) == before


def test_ctrl_c_while_writing_stops_a_projection_before_the_next_file(timeflow, here, ctrl_c):
    shutil.copy("P1.csv", "P2.csv")
    status, _, messages = timeflow("project", "P1.csv", "P2.csv", "--reference", "projected", "--out", "new")
    assert status == 130
    assert "P2" not in messages
    assert not (here / "new/cells/P2.h5ad").exists()


def with_small_files(command, **environment):
    pytest.importorskip("resource")
    program = """if True:
        import resource, sys
        from timeflow.cli import main

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        sys.exit(main(sys.argv[1:]))
    """
    command = [sys.executable, "-B", "-c", program, *command]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.slow
def test_a_disk_that_fills_among_small_arrays_gives_one_message(here):
    before = contents(here)
    run = with_small_files(["delorean", "course.csv", *FIT, "--out", "fit", "--overwrite"])
    assert run.returncode == 1
    (message,) = run.stderr.partition("Writing ...\n")[2].splitlines()
    assert "could not be written to fit:" in message
    assert contents(here) == before


@pytest.mark.slow
def test_a_limit_that_stops_the_cache_of_compiled_code_gives_one_message(here, tmp_path):
    before = contents(here)
    command = ["delorean", "course.csv", *FIT, "--out", "fit", "--overwrite", "--quiet"]
    run = with_small_files(command, NUMBA_CACHE_DIR=str(tmp_path / "cold"))
    assert run.returncode == 1
    (message,) = run.stderr.splitlines()
    assert "File too large. Raise the limit on the size of files (ulimit -f)" in message
    assert contents(here) == before
