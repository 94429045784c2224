import gc
import os
import weakref
from unittest.mock import Mock, patch

import anndata
import numpy as np
import pandas as pd
import pytest
from cohorts import TIME, cohort, healthy, patient, reference

import timeflow as tf

N_FILES = 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    for i in range(N_FILES):
        patient(i + 1, 600, blocked=i % 2 == 1).to_df().to_csv(folder / f"P{i}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def local(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    assert (tf.tl.project_files(files, reference(), out)["status"] == "projected").all()
    return out


def contents(out):
    return {path.name: path.read_bytes() for kind in ("summaries", "csv") for path in (out / kind).glob("P*")}


def test_summaries_give_the_comparison_of_the_cells(files, local):
    sheet = pd.DataFrame({"file": [f"P{i}.csv" for i in range(N_FILES)], "group": ["well", "ill"] * 3})
    samples = tf.io.read_summaries(local, sample_sheet=sheet)
    cells = tf.tl.project(tf.read(files, sample_sheet=sheet), reference(), copy=True)
    written = anndata.read_h5ad(local / "cells" / "P1.h5ad")
    np.testing.assert_array_equal(written.obs[TIME], cells.obs[TIME][written.obs_names])
    for adata in (samples, cells):
        tf.tl.compare(adata, "sample", "group", control="well")
    pd.testing.assert_frame_equal(*(a.uns["timeflow_compare"]["curves"] for a in (samples, cells)))


def test_files_of_one_specimen_are_pooled(local):
    sheet = pd.DataFrame({"file": [f"P{i}" for i in range(N_FILES)], "sample": list("aabbcd")})
    samples = tf.io.read_summaries(local, sample_sheet=sheet)
    tf.tl.compare(samples, reference=reference())
    sizes = samples.obs.groupby("sample", observed=True)["cells"].sum()
    assert samples.uns["timeflow_compare"]["samples"]["cells"].tolist() == sizes.tolist()


def test_a_run_resumes_after_an_interruption(files, local, tmp_path):
    def interrupt(rows):
        if rows["file"].iloc[0] == "P2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tf.tl.project_files(files, reference(), tmp_path, on_file=interrupt)
    (tmp_path / "cells" / "P1.h5ad").unlink()
    status = tf.tl.project_files(files, reference(), tmp_path)["status"]
    assert status.tolist() == ["done before", "projected", "done before", *["projected"] * 3]
    assert contents(tmp_path) == contents(local)


def test_one_file_is_in_memory_at_a_time(files, tmp_path):
    earlier, read = [], tf.io.read

    def read_alone(*arguments, **options):
        gc.collect()
        alive.append(sum(values() is not None for values in earlier))
        earlier.append(weakref.ref((adata := read(*arguments, **options)).X))
        return adata

    alive = []
    with patch("timeflow.io.read", read_alone):
        tf.tl.project_files(sorted(files.iterdir())[:3], reference(), tmp_path)
    assert alive == [0, 0, 0]


def test_bad_files_do_not_stop_the_others(files, tmp_path):
    (tmp_path / "torn.fcs").write_bytes(b"FCS3.1")
    patient(1, 300).to_df().iloc[:, 4:].to_csv(tmp_path / "short.csv", index=False)
    paths = [tmp_path / "torn.fcs", tmp_path / "short.csv", files / "P0.csv"]
    table = tf.tl.project_files(paths, reference(), tmp_path / "out")
    assert table["status"].tolist() == ["failed", "failed", "projected"]
    assert "lack the markers ['CD34', 'CD38'" in table["error"][1]
    assert tf.io.read_summaries(tmp_path / "out").obs["sample"].tolist() == ["P0"]


def test_other_results_are_not_replaced_unasked(files, local, tmp_path):
    before, other = contents(local), tf.Reference.from_adata(healthy(), max_cells=1_000)
    with pytest.raises(FileExistsError, match="another reference"):
        tf.tl.project_files(files, other, local)
    assert (tf.tl.project_files(files, reference(), local, align=False)["status"] == "failed").all()
    (tmp_path / "P0.csv").write_bytes((files / "P1.csv").read_bytes())
    assert "another file" in tf.tl.project_files(tmp_path / "P0.csv", reference(), local)["error"][0]
    with pytest.raises(FileExistsError, match="replace the input"):
        tf.tl.project_files(local / "csv", reference(), local, overwrite=True)
    assert contents(local) == before

    tf.tl.project_files(files / "P0.csv", reference(), tmp_path / "out")
    tf.tl.project_files(files / "P1.csv", other, tmp_path / "out", overwrite=True)
    with pytest.raises(ValueError, match="different references"):
        tf.io.read_summaries(tmp_path / "out")


def test_cells_outside_the_gate_keep_their_rows_and_count_in_no_summary(files, tmp_path):
    table = tf.tl.project_files(files / "P0.csv", reference(), tmp_path, keep="CD71 < 0.4")
    kept = pd.read_csv(files / "P0.csv")["CD71"] < 0.4
    assert pd.read_csv(tmp_path / "csv" / "P0.csv")[TIME].notna().tolist() == kept.tolist()
    assert (
        table["cells"].tolist() == tf.io.read_summaries(tmp_path).obsm["timeflow_summary_cells"][0].tolist()
    )
    assert table["cells"].tolist() == [kept.sum()]
    assert tf.tl.project_files(files / "P0.csv", reference(), tmp_path)["status"].tolist() == ["failed"]


def test_files_are_cleaned_as_the_references_were(data_dir, tmp_path):
    file = data_dir / "ungated" / "Donor1.fcs"
    known = tf.read(file)[::20].copy()
    for step in (tf.pp.compensate, tf.pp.clean, tf.pp.transform, tf.pp.scale):
        step(known)
    tf.tl.pseudotime(known, 0, weights="euclidean", method="paper")
    made = tf.Reference.from_adata(known)
    cleaned, whole = (tf.tl.project_files(file, made, tmp_path / str(c), clean=c) for c in (True, False))
    cells = anndata.read_h5ad(tmp_path / "True" / "cells" / "Donor1.h5ad").obs
    junk = cells["timeflow_qc"] != "pass"
    assert junk.any()
    assert cells.loc[junk, [TIME, "timeflow_novelty"]].isna().all(axis=None)
    assert (cleaned["cells"][0], whole["cells"][0]) == ((~junk).sum(), len(cells))


def test_a_file_may_hold_several_samples(tmp_path):
    cohort({"a": patient(1, 300), "b": patient(2, 400)}).write_h5ad(tmp_path / "both.h5ad")
    table = tf.tl.project_files(tmp_path / "both.h5ad", reference(), tmp_path / "out")
    assert table[["sample", "cells"]].to_numpy().tolist() == [["a", 300], ["b", 400]]


@pytest.mark.slow
def test_dask_gives_the_same_results_when_a_worker_is_killed(files, local, tmp_path):
    distributed = pytest.importorskip("distributed")
    import psutil

    from timeflow.cli import main

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        processes, killed = client.run(os.getpid), []

        def kill_a_busy_worker(_):
            if not killed:
                killed.append(max(tasks := client.processing(), key=lambda address: len(tasks[address])))
                psutil.Process(processes[killed[0]]).kill()

        table = tf.tl.project_files(files, reference(), tmp_path, client=client, on_file=kill_a_busy_worker)
        assert killed[0] not in client.run(os.getpid)
        assert "failed" not in table["status"].tolist()
        assert contents(tmp_path) == contents(local)

        arguments = [files, "--reference", local / "reference.tfref", "--out", tmp_path / "command"]
        assert main(["project", *map(str, arguments), "--scheduler", cluster.scheduler_address]) == 0
        assert contents(tmp_path / "command") == contents(local)


def test_outdated_and_repeated_summaries_do_not_enter_a_comparison(files, tmp_path, caplog):
    paths = [tmp_path / f"{name}.csv" for name in ("kept", "broken", "copy")]
    for path, name in zip(paths, ["P0.csv", "P1.csv", "P0.csv"], strict=True):
        path.write_bytes((files / name).read_bytes())
    tf.tl.project_files(paths[:2], reference(), tmp_path / "out")
    paths[1].write_text("")
    tf.tl.project_files(paths[:2], reference(), tmp_path / "out", overwrite=True)
    sheet = pd.DataFrame({"file": ["kept", "broken"], "group": ["well", "ill"]})
    assert tf.io.read_summaries(tmp_path / "out", sample_sheet=sheet).obs["sample"].tolist() == ["kept"]
    assert "left out: ['broken']" in caplog.text
    tf.tl.project_files(paths[2], reference(), tmp_path / "out")
    with pytest.raises(ValueError, match="identical files"):
        tf.io.read_summaries(tmp_path / "out")


def test_a_file_that_keeps_killing_its_worker_fails_alone(files, tmp_path):
    distributed = pytest.importorskip("distributed")

    class Cluster:
        """Dask blames every task that was on a worker when it died: here, all that wait with P1."""

        loop, waiting = None, ()

        def submit(self, function, job, pure):
            self.waiting = (*self.waiting, job.name)

            def result():
                if "P1" in self.waiting:
                    raise distributed.KilledWorker(job.name, Mock(), 3)
                return function(job)

            return Mock(result=result)

        def cancel(self, futures):
            self.waiting = ()

    with patch("distributed.as_completed", lambda futures, loop: list(futures)):
        table = tf.tl.project_files(sorted(files.iterdir())[:3], reference(), tmp_path, client=Cluster())
    assert table["status"].tolist() == ["projected", "failed", "projected"]


def test_the_files_of_earlier_calls_can_be_listed(files, local):
    table = tf.tl.project_files(files / "P2.csv", reference(), local, list_earlier=True)
    assert table["file"].tolist() == ["P0", "P1", "P3", "P4", "P5", "P2"]
    assert set(table["status"]) == {"done before"}
