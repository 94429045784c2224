import flowio
import numpy as np
import pytest
from fcs_files import FLOW_PANEL, all_channels, flow_events, write_fcs

import timeflow as tf
from timeflow.cytometry.files.fcs import open_data_set

SOURCES = [
    "B01 KC-A-W---91-US.fcs",
    "Cytek_xP5.fcs",
    "EY_2013-07-19_PBS_FCS_3.1_Well_A1.001.fcs",
    "astrios_linear.fcs",
    "calibur_0877408774.B08",
    "coulter.lmd",
    "cyflow_cube_8.fcs",
    "fc500.LMD",
    "gallios_ploidy.LMD",
    "guava_easycyte.fcs",
    "lsr2_comp_trans.fcs",
    "../originals/sample_masscyt.fcs",
    "../../cases/fcs32_mixed_types.fcs",
]


@pytest.mark.filterwarnings("ignore::UserWarning:flowio")
@pytest.mark.parametrize("name", SOURCES)
def test_an_extended_file_reads_as_its_source_did(data_dir, tmp_path, name):
    source, copy = data_dir / "instruments" / name, tmp_path / "out.fcs"
    before = tf.read(source)
    score = np.random.default_rng(0).random(before.n_obs)
    tf.io.extend_fcs(source, copy, {"score": score})
    after = tf.read(copy)
    assert list(after.var_names) == list(before.var_names)
    facts = ["instrument", "scale", "compensated"]
    assert after.uns["timeflow_files"]["files"][facts].equals(before.uns["timeflow_files"]["files"][facts])
    expected = np.column_stack([all_channels(source), score])
    np.testing.assert_allclose(all_channels(copy), expected, rtol=1e-6)
    np.testing.assert_allclose(flowio.FlowData(copy).as_array()[:, -1], score, rtol=1e-6)


@pytest.mark.parametrize(("kind", "bits"), [("F", 32), ("D", 64), ("I", 8), ("I", 16), ("I", 32)])
@pytest.mark.parametrize("largest", [0.5, 1])
def test_a_new_channel_means_the_same_in_every_file_and_reader(tmp_path, kind, bits, largest):
    stored = [[3, 200], [2**bits - 1 if kind == "I" else 0.1, 5]]
    source = write_fcs(
        tmp_path / "a.fcs", stored, {"CD3": "", "CD4": ""}, kind=kind, bits=[bits] * 2, big_endian=True
    )
    tf.io.extend_fcs(source, tmp_path / "b.fcs", {"pseudotime": [0.25, largest]})
    copy = flowio.FlowData(tmp_path / "b.fcs")
    for applies_gain in (False, True):
        assert copy.as_array(preprocess=applies_gain)[:, 2].tolist() == [0.25, largest]
    assert (copy.text["p3r"], copy.text["p3g"]) == ("2", "1")
    assert np.array_equal(copy.as_array(preprocess=False)[:, :2], open_data_set(source).stored_values())


def test_a_new_channel_never_takes_the_clocks_name(tmp_path, caplog):
    source = write_fcs(tmp_path / "a.fcs", flow_events(3), FLOW_PANEL, {"$TIMESTEP": 0.5})
    tf.io.extend_fcs(source, tmp_path / "b.fcs", {"time": [0, 0.5, 1]})
    copy = flowio.FlowData(tmp_path / "b.fcs")
    assert copy.pnn_labels[-2:] == ["Time", "timeflow_time"]
    assert copy.as_array()[:, -2:].tolist() == [[0, 0], [0.5, 0.5], [1, 1]]
    assert "timeflow_time" in caplog.text


def test_extending_replaces_a_channel_and_never_a_file(tmp_path):
    source = write_fcs(tmp_path / "a.fcs", flow_events(3), FLOW_PANEL)
    tf.io.extend_fcs(source, tmp_path / "b.fcs", {"pseudotime": [0, 0.5, 1]})
    with pytest.raises(FileExistsError):
        tf.io.extend_fcs(source, tmp_path / "b.fcs", {"pseudotime": [0, 0, 0]})
    with pytest.raises(ValueError, match="needs 3 finite values"):
        tf.io.extend_fcs(source, tmp_path / "c.fcs", {"pseudotime": [0, np.nan, 1]})
    tf.io.extend_fcs(tmp_path / "b.fcs", tmp_path / "b.fcs", {"pseudotime": [1, 0.5, 0]}, overwrite=True)
    assert all_channels(tmp_path / "b.fcs")[:, 7:].tolist() == [[1], [0.5], [0]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.fcs", "b.fcs"]


def test_a_column_of_obs_finds_its_events_by_name(tmp_path):
    adata = tf.read([write_fcs(tmp_path / name, flow_events(3), FLOW_PANEL) for name in ("a.fcs", "b.fcs")])
    adata.obs["score"] = np.arange(6.0)
    channels = {"score": adata.obs["score"].iloc[[5, 0, 3]]}
    with pytest.raises(ValueError, match="missing="):
        tf.io.extend_fcs(tmp_path / "b.fcs", tmp_path / "c.fcs", channels)
    with pytest.raises(ValueError, match=r"from \['a'\], and not from b\.fcs"):
        tf.io.extend_fcs(tmp_path / "b.fcs", tmp_path / "c.fcs", {"score": adata.obs["score"][:3]})
    with pytest.raises(ValueError, match="holds text"):
        tf.io.extend_fcs(tmp_path / "b.fcs", tmp_path / "c.fcs", {"sample": adata.obs["sample"]})
    tf.io.extend_fcs(tmp_path / "b.fcs", tmp_path / "c.fcs", channels, missing=9)
    assert all_channels(tmp_path / "c.fcs")[:, -1].tolist() == [3, 9, 5]


def test_files_of_one_name_get_their_own_cells(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        write_fcs(tmp_path / folder / "tube.fcs", flow_events(2), FLOW_PANEL)
    score = tf.read([tmp_path / "a", tmp_path / "b"]).obs.assign(score=range(4))["score"]
    tf.io.extend_fcs(tmp_path / "b" / "tube.fcs", tmp_path / "out.fcs", {"score": score})
    assert all_channels(tmp_path / "out.fcs")[:, -1].tolist() == [2, 3]
    with pytest.raises(ValueError, match="not from tube"):
        tf.io.extend_fcs(tmp_path / "b" / "tube.fcs", tmp_path / "other.fcs", {"score": score[:2]})
