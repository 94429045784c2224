"""Full disks, read-only installs, narrow encodings, threads, and what shared files give away."""

import json
import os
import stat
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import numba
import numpy as np
import pytest
from cohorts import patient, reference
from fcs_files import FLOW_PANEL, flow_events, write_fcs

import timeflow as tf
from timeflow import atomic
from timeflow.cli import main
from timeflow.numerics.threads import in_threads, kernel


@pytest.fixture
def study(tmp_path):
    folder = tmp_path / "ward 7"
    folder.mkdir()
    for i in range(3):
        patient(i + 1, 400).to_df().to_csv(folder / f"P{i}.csv", index=False)
    reference().save(folder / "healthy.tfref")
    return folder


def project(study, *options):
    out = study.parent / "out"
    return main(
        ["project", str(study), "--reference", str(study / "healthy.tfref"), "--out", str(out), *options]
    ), out


def test_no_result_holds_the_inputs_folder(study):
    status, out = project(study)
    assert status == 0
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} >= {".h5ad", ".tfsum", ".html"}
    assert [path.name for path in files if str(study.parent).encode() in path.read_bytes()] == []


def test_the_summary_of_an_input_that_changed_is_refused_by_name(study):
    _, out = project(study)
    patient(9, 400).to_df().to_csv(study / "P1.csv", index=False)
    assert project(study)[0] == 1
    with pytest.raises(ValueError, match=r"\['P1'\] changed"):
        tf.io.read_summaries(out)
    assert project(study, "--overwrite")[0] == 0
    assert tf.io.read_summaries(out).n_obs == 3


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(members["manifest.json"]))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["atlas"].pop("unit"), r"atlas\.unit is missing"),
        (lambda content: content.update(n_cells="many"), "n_cells has the wrong type"),
        (lambda content: content["panel"]["features"].pop(), r"atlas\.points has the shape"),
    ],
)
def test_a_manifest_is_checked_against_its_schema(study, change, message):
    with pytest.raises(ValueError, match=message):
        tf.Reference.load(rewritten(study / "healthy.tfref", lambda manifest: change(manifest["content"])))


def test_entries_that_are_optional_or_unknown_do_no_harm(study):
    def change(manifest):
        del manifest["content"]["flow"]
        manifest["content"]["atlas"]["remark"] = "added by another program"

    assert tf.Reference.load(rewritten(study / "healthy.tfref", change)).identity == reference().identity


def test_a_small_file_that_unpacks_to_much_is_refused_at_once(tmp_path):
    with zipfile.ZipFile(tmp_path / "small.tfref", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("manifest.json", b" " * 60_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="unpacks to 60 MB"):
            tf.Reference.load(tmp_path / "small.tfref")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_reading_in_threads_changes_no_setting(tmp_path, monkeypatch):
    path = write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL)
    seen, build = set(), anndata.AnnData._init_as_actual
    monkeypatch.setattr(
        anndata.AnnData,
        "_init_as_actual",
        lambda *arguments, **options: (
            seen.add(anndata.settings.check_uniqueness) or build(*arguments, **options)
        ),
    )
    with ThreadPoolExecutor(4) as pool:
        assert all(adata.obs_names.is_unique for adata in pool.map(tf.read, [path] * 8))
    assert seen == {True}


def test_a_full_disk_gives_one_message(tmp_path):
    pytest.importorskip("resource")
    program = """if True:
        import resource, sys
        import anndata, numpy, timeflow.io
        from timeflow.cli._main import COMMANDS, main
        from timeflow.cli._output import OutputFolder

        def execute(options, journal):
            with OutputFolder(options, ["result.h5ad"]).draft() as draft:
                write = timeflow.io.write_h5ad
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
                write(anndata.AnnData(numpy.ones((3_000, 20))), draft / "result.h5ad")

        COMMANDS["demo"].execute = execute
        sys.exit(main(["demo", "--out", "results"]))
    """
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    (message,) = run.stderr.splitlines()
    assert "could not be written" in message
    assert not list(tmp_path.iterdir())


def test_kernels_run_where_they_cannot_be_cached():
    names = {}
    exec("def double(x): return 2 * x", names)  # Without a source file, numba finds no place for a cache.
    assert kernel(names["double"])(2) == 4
    sources = Path(tf.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text("utf-8")] == ["threads.py"]


def test_names_print_in_a_narrow_encoding(tmp_path):
    path = write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL | {"PE-A": "IFNγ"})
    command = [sys.executable, "-m", "timeflow", "inspect", path]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, cwd=tmp_path)
    assert b"IFN\\u03b3" in printed


def test_threads_follow_numbas_setting():
    usual = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert set(in_threads(lambda _: threading.get_ident(), range(8))) == {threading.get_ident()}
    finally:
        numba.set_num_threads(usual)


def test_drafts_get_the_access_of_an_ordinary_folder(tmp_path):
    (tmp_path / "usual").mkdir()
    with atomic.hidden_folder(tmp_path) as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == stat.S_IMODE((tmp_path / "usual").stat().st_mode)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_file_is_no_longer_mapped_when_it_is_replaced(tmp_path, monkeypatch):
    path, mapped, replace = write_fcs(tmp_path / "a.fcs", flow_events(), FLOW_PANEL), [], Path.replace

    def watched(source, target):
        mapped.append(str(path) in Path("/proc/self/maps").read_text())
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    tf.io.extend_fcs(path, path, {"order": np.arange(300)}, overwrite=True)
    assert mapped == [False]
