import io

import matplotlib.pyplot as plt
import pytest
from forks import fork

import timeflow as tf
from timeflow.pl._figure import PALETTE, palette

PLOTS = {
    "trends": lambda adata, **how: tf.pl.trends(adata, adata.var_names[0], color="stage", **how),
    "stages": lambda adata, **how: tf.pl.stages(adata, "stage", **how),
    "heatmap": lambda adata, **how: tf.pl.heatmap(adata, color="stage", **how),
    "distribution": lambda adata, **how: tf.pl.distribution(adata, color="stage", **how),
}


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_users_text_stays_text_and_nothing_else_changes(plot):
    adata = fork(300, fates=False)
    adata.var_names = [r"$\bad{$", "b", "c", "d"]
    adata.obs["stage"] = adata.obs["stage"].cat.rename_categories({"Mono": "_low $x^$"})
    settings = dict(plt.rcParams)
    figure = plot(adata, show=False).figure
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert ">_low $x^$<" in svg.getvalue()
    assert dict(plt.rcParams) == settings
    assert not adata.uns


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_ax_and_show(plot, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    adata = fork(300, fates=False)
    figure, axes = plt.subplots(1, 2, figsize=(7, 3))
    assert plot(adata, ax=axes[0]) is axes[0]
    assert (shown, plt.get_fignums(), figure.get_figwidth()) == ([], [figure.number], 7)
    with pytest.raises(ValueError, match="1 panels, but ax= holds 2"):
        plot(adata, ax=axes)
    assert plot(adata) is None
    assert shown == [True]


def test_palettes_follow_scanpy_and_agree_between_plots():
    adata = fork(300)
    assert palette(adata, "stage", ["Mono", "Ery"]) == {"Mono": PALETTE[2], "Ery": PALETTE[0]}
    adata.uns["stage_colors"] = ["red", "#00ff00", "#0000ff"]
    assert palette(adata, "stage", ["Mono", "Ery"]) == {"Mono": "#0000ff", "Ery": "#ff0000"}
    assert len(set(palette(adata, None, range(40)).values())) == 40
