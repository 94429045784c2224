"""Polygons in the instrument's units, and the plots of what was kept."""

import numpy as np
import pandas as pd
import pytest
from fcs_files import write_fcs
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path

import timeflow as tf

TRIANGLE = "polygon(CD4 on arcsinh 150: 100 20000 20000; FSC-A: 40000 40000 90000)"


def events(folder, seed):
    random = np.random.default_rng(seed)
    values = np.c_[random.uniform(2e4, 1e5, 2_000), 150 * np.sinh(random.uniform(-1, 6, (2_000, 2)))]
    write_fcs(folder / f"{seed}.fcs", values, {"FSC-A": "", "FITC-A": "CD4", "PE-A": "CD8"})
    return tf.read(folder / f"{seed}.fcs")


def inside(raw, across, up):
    points = np.c_[np.arcsinh(raw.X[:, 0] / 150), raw.obs["FSC-A"]]
    return Path(np.c_[np.arcsinh(np.divide(across, 150)), up]).contains_points(points)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return events(tmp_path_factory.mktemp("shapes"), 0)


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 1_000))
def test_a_polygon_holds_the_same_cells_whatever_the_transform(raw, seed):
    random = np.random.default_rng(seed)
    angles = np.sort(random.uniform(0, 2 * np.pi, 7))
    across, up = np.round(150 * np.sinh(2.5 + 3 * np.cos(angles))), np.round(6e4 + 3e4 * np.sin(angles))
    text = f"polygon(CD4 on arcsinh 150: {' '.join(map(str, across))}; FSC-A: {' '.join(map(str, up))})"
    for cells in (raw, tf.pp.transform(raw, "logicle", copy=True)):
        kept = tf.pp.gate(cells, keep=text, copy=True)
        assert list(kept.obs_names) == list(raw.obs_names[inside(raw, across, up)])


def test_a_polygon_is_negated_joined_and_replayed(raw, tmp_path):
    source = tf.pp.gate(raw, keep=f"not {TRIANGLE}, CD8 > 0", copy=True)
    new = events(tmp_path, 1)
    wanted = ~inside(new, [100, 20_000, 20_000], [4e4, 4e4, 9e4]) & (new.X[:, 1] > 0)
    assert list(tf.pp.replay(new, source).obs_names) == list(new.obs_names[wanted])


@pytest.mark.parametrize(
    "inner", ["CD4: 1 2 3", "CD4: 1 2; CD8: 1 2", "CD4: 1 2 x; CD8: 1 2 3", "CD4: 1 2 nan; CD8: 1 2 3"]
)
def test_a_bad_polygon_gets_an_example(raw, inner):
    with pytest.raises(ValueError, match=r"Write it as in polygon\("):
        tf.pp.gate(raw, keep=f"polygon({inner})", copy=True)


def test_the_cuts_are_drawn_on_the_events_that_went_too(raw, tmp_path):
    kept = tf.pp.gate(raw, keep=TRIANGLE, copy=True)
    tf.pp.gate(kept, keep="CD8 > 1000")
    tf.io.write_h5ad(kept, tmp_path / "kept.h5ad")
    plane, histogram = tf.pl.kept(tf.read(tmp_path / "kept.h5ad"), show=False)
    assert len(plane.collections[0].get_offsets()) == raw.n_obs
    assert plane.lines[0].get_ydata().tolist() == [4e4, 4e4, 9e4, 4e4]
    ticks = pd.Series(histogram.get_xticks(), [label.get_text() for label in histogram.get_xticklabels()])
    assert histogram.collections[-1].get_segments()[0][0, 0] == pytest.approx(ticks["10³"])
