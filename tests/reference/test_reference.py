import json
import subprocess
import sys
import zipfile

import anndata
import numpy as np
import pandas as pd
import pytest
from cohorts import TIME, healthy, patient, reference
from fcs_files import write_fcs
from hypothesis import given
from hypothesis import strategies as st

import timeflow as tf
from timeflow.batches.staining import StainedPopulations
from timeflow.reference.build import aligned_as_new


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "healthy.tfref"
    reference().save(path)
    return path


def test_a_new_process_projects_identically(saved, tmp_path):
    patient(1).write_h5ad(path := tmp_path / "patient.h5ad")
    script = "import sys, anndata, timeflow as tf; a = anndata.read_h5ad(sys.argv[1]); "
    script += "tf.tl.project(a, sys.argv[2]); a.write_h5ad(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path, saved], check=True)
    here, there = tf.tl.project(patient(1), reference(), copy=True), anndata.read_h5ad(path)
    assert here.obs.equals(there.obs)
    assert here.obsm["timeflow_fate_probabilities"].equals(there.obsm["timeflow_fate_probabilities"])


def test_it_holds_the_lineages_and_their_trends(saved):
    loaded = tf.Reference.load(saved)
    assert loaded.lineages == ["Neutrophil mature", "Erythroid mature"]
    assert loaded.samples == [f"H{i}" for i in range(5)]
    expected = tf.tl.trends(healthy(), copy=True).varm["timeflow_trends_Erythroid mature"]
    np.testing.assert_allclose(loaded.trends["Erythroid mature"], expected, atol=1e-4)


def test_the_file_does_not_depend_on_a_round_trip_of_the_cells(saved, tmp_path):
    healthy().copy().write_h5ad(tmp_path / "healthy.h5ad")
    again = tf.Reference.from_adata(anndata.read_h5ad(tmp_path / "healthy.h5ad"))
    assert again.identity == reference().identity
    tf.Reference.load(saved).save(tmp_path / "copy.tfref")
    assert (tmp_path / "copy.tfref").read_bytes() == saved.read_bytes()


def test_its_size_is_bounded_and_rare_stages_stay():
    small = tf.Reference.from_adata(healthy(), max_cells=1_000)
    assert len(small.atlas.points) == 1_000
    assert (small.landmarks.time < 0.1).mean() > (healthy().obs[TIME] < 0.1).mean()
    placed = tf.tl.project(patient(1), small, copy=True).obs
    assert placed[TIME].corr(placed["true_time"]) > 0.85


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_damage_is_an_error_or_harmless(saved, where, flipped, cut):
    data = bytearray(saved.read_bytes())
    data[position := int(where * len(data))] ^= flipped
    (broken := saved.with_name("broken.tfref")).write_bytes(data[:position] if cut else data)
    try:
        tf.Reference.load(broken).save(broken, overwrite=True)
    except ValueError as error:
        assert "is damaged" in str(error)  # noqa: PT017
    else:
        assert broken.read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": "timeflow reference", "version": 99}, "Upgrade timeflow"),
        ({"format": "timeflow summary", "version": 1}, "it is a timeflow summary"),
        ({"format": "timeflow reference", "version": 1, "content": {"$array": "0.npy"}}, "Object arrays"),
    ],
)
def test_other_files_are_refused(tmp_path, manifest, message):
    with zipfile.ZipFile(tmp_path / "other.tfref", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([{}]))
    with pytest.raises(ValueError, match=message):
        tf.Reference.load(tmp_path / "other.tfref")


def test_a_save_is_whole_or_absent(saved, monkeypatch):
    before = saved.read_bytes()
    with pytest.raises(FileExistsError):
        reference().save(saved)
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reference().save(saved, overwrite=True)
    assert saved.read_bytes() == before
    assert not list(saved.parent.glob(".*"))


def test_samples_fitted_apart_get_one_scale():
    whole, young = patient(1, 1_000), patient(2, 2_000)
    young = young[young.obs["true_time"] < 0.55].copy()
    for adata in (whole, young):
        tf.tl.pseudotime(adata, {"stage": "HSC"}, weights="euclidean")
    assert young.obs[TIME].max() == whole.obs[TIME].max() == 1
    joint = tf.Reference.from_adata([whole, young])
    assert joint.samples == ["sample 1", "sample 2"]
    for adata in (whole, young):
        tf.tl.project(adata, joint)
    assert young.obs[TIME].quantile(0.99) < 0.7 * whole.obs[TIME].quantile(0.99)
    assert young.obs["timeflow_path_length"].corr(young.obs[TIME]) > 0.99


def test_unfit_cells_are_refused():
    with pytest.raises(KeyError, match=r"Run tf\.tl\.pseudotime"):
        tf.Reference.from_adata(patient(1))
    changed = healthy().copy()
    changed.X[:, 0] *= 0.5
    with pytest.raises(ValueError, match="have changed"):
        tf.Reference.from_adata(changed)
    other = tf.tl.pseudotime(tf.pp.scale(patient(1, 300), copy=True), 0, weights="euclidean", copy=True)
    with pytest.raises(ValueError, match="preprocessed apart"):
        tf.Reference.from_adata([healthy(), other])


def test_a_density_transfers_with_the_preprocessing(saved):
    raw = patient(1)[:, ::-1].copy()
    tf.tl.density(raw, reference=saved)
    ready = tf.tl.density(tf.pp.replay(patient(1), healthy()), reference=healthy(), copy=True)
    np.testing.assert_allclose(raw.obs["timeflow_log_density"], ready.obs["timeflow_log_density"], atol=1e-4)
    again = tf.tl.density(healthy(), reference=reference(), copy=True)
    np.testing.assert_allclose(again.obs["timeflow_log_density"], healthy().obs["timeflow_log_density"])

    tf.tl.pseudotime(raw, {"stage": "HSC"})
    assert raw.uns["timeflow_density"]["transferred"]
    assert raw.obs[TIME].corr(raw.obs["true_time"]) > 0.85
    with pytest.raises(ValueError, match="leave out model="):
        tf.tl.density(raw, reference=saved, steps=5)


def activated(rng, n_cells=1_500):
    """A simulated file, whose detectors only a panel names. Just the CD4 cells become fully active."""
    helper = rng.random(n_cells) < 0.5
    time = rng.beta(1, 2, n_cells) * np.where(helper, 1, 0.4)
    logs = np.column_stack([np.where(helper, 4, 1.5), 2 + 2 * time, 2.3 + 2.2 * time**2, 4.4 - 2 * time])
    return 10 ** rng.normal(logs, 0.12) + rng.normal(0, 30, logs.shape)


def test_healthy_files_get_the_references_panel_and_gate_and_do_not_differ_from_it(tmp_path):
    rng, panel = np.random.default_rng(0), {"B1-A": "CD4", "B2-A": "CD69", "B3-A": "CD44", "B4-A": "CD62L"}
    files, events = [tmp_path / f"{number}.fcs" for number in range(8)], [activated(rng) for _ in range(8)]
    for file, own in zip(files, events, strict=True):
        write_fcs(file, own, dict.fromkeys(panel, ""))
    cells = tf.read(files[:4], panel=pd.DataFrame(panel.items(), columns=["channel", "marker"]))
    tf.pp.gate(cells, keep="CD4 > 2000")
    tf.pp.transform(cells)
    tf.pp.scale(cells)
    tf.tl.density(cells, markers=["CD69", "CD44", "CD62L"], steps=1)
    tf.tl.pseudotime(cells, "CD62L high, CD69 low", markers=["CD69", "CD44", "CD62L"])
    gated, new = tf.Reference.from_adata(cells), tf.read(files[4:])
    tf.tl.project(new, gated)
    tf.tl.compare(new, reference=gated)
    assert tf.get.projection(new)["cells"].tolist() == [(own[:, 0] > 2000).sum() for own in events[4:]]
    assert tf.get.compare(new).empty


def test_donors_are_aligned_to_the_mean_of_all_and_as_roughly_as_new_samples():
    rng, donors = np.random.default_rng(0), np.repeat(np.arange(3), 800)
    rows, own, new = np.arange(len(donors)), [], []
    for _ in range(12):
        values, others = np.split(np.arcsinh(activated(rng, 2 * len(donors))[:, 1:] / 150) / 7, 2)
        own.append(np.mean((aligned_as_new(values, donors, rows) - values) ** 2))
        populations = StainedPopulations.of(values)
        new += [
            np.mean((populations.match(cells).apply(cells) - cells) ** 2) for cells in np.split(others, 3)
        ]
    # A sample strays from a mean that includes it by 1 − 1/n of its variance, and a new one by 1 + 1/n.
    assert np.mean(own) / np.mean(new) == pytest.approx(0.5, abs=0.15)
    aligned = aligned_as_new(values + 0.03 * (donors[:, None] - 1), donors, rows)
    np.testing.assert_allclose((aligned - values).reshape(3, -1).mean(axis=1), 0, atol=0.005)
