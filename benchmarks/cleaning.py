"""Cleaning: simulated junk among real cells, real files beside PeacoQC, and a million events.

The comparisons with PeacoQC need `pip install peacoqc-rs polars`, and are left out without it.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from tasks import data_folder, timed

import timeflow as tf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import junk

ROOT = {"CD34": "high", "CD38": "low"}


def read_simulated(simulated, **options):
    with tempfile.TemporaryDirectory() as folder:
        return tf.read(simulated.write(Path(folder, "marrow.fcs")), **options)


def marrow(instrument, share, **options):
    simulated, stage = junk.real_marrow(data_folder(), instrument, share)
    adata = read_simulated(simulated, **options)
    adata.obs["kind"] = simulated.kind
    adata.obs["stage"] = pd.Categorical(np.where(simulated.kind == junk.CELL, stage[simulated.source], None))
    return adata


def prepared(adata):
    for step in (tf.pp.compensate, tf.pp.transform, tf.pp.scale):
        step(adata)
    return adata


def removal():
    for instrument in ("mass", "flow"):
        obs = tf.pp.clean(marrow(instrument, 0.25), remove=False, copy=True).obs
        gone = obs["timeflow_qc"] != "pass"
        by_stage = gone.groupby(obs["stage"], observed=True).mean()
        print(f"\n{instrument}: {gone[obs['kind'] != junk.CELL].mean():.1%} of the junk goes")
        print(
            (100 * pd.concat([gone.groupby(obs["kind"]).mean(), by_stage[["HSC", "MPP"]]]))
            .round(1)
            .to_string()
        )


def ordering():
    stages = anndata.read_h5ad(data_folder() / "ordering" / "marrow.h5ad", backed="r").uns["lineages"]
    for instrument in ("mass", "flow"):
        events = marrow(instrument, 0.25, markers=junk.SURFACE)
        variants = {
            "no junk": events[events.obs["kind"] == junk.CELL],
            "junk kept": events,
            "cleaned": events,
        }
        for name, given in variants.items():
            adata = prepared(tf.pp.clean(given, remove=name == "cleaned", copy=True))
            tf.tl.pseudotime(adata, ROOT)
            tf.tl.lineages(adata)
            concordance = tf.metrics.ordering(adata, "stage", stages=stages)["concordance"]
            is_junk = (adata.obs["kind"] != junk.CELL).groupby(adata.obs["timeflow_lineage"], observed=True)
            print(
                f"{instrument}, {name}: concordance {concordance:.3f}; "
                f"the worst of {adata.obsm['timeflow_branch_masks'].shape[1]} lineages and the trunk "
                f"is {is_junk.mean().max():.1%} junk"
            )


def peacoqc_inputs(adata):
    """Give PeacoQC what it asks for: transformed fluorescence, with scatter and time."""
    import polars

    values = adata.to_df()
    table = np.arcsinh(values / 150) if values.to_numpy().max() > 40 else values
    table = table.assign(**adata.obs.select_dtypes("number")).astype(np.float32)
    frame = polars.DataFrame({name: column.to_numpy() for name, column in table.items()})
    return frame, list(values), dict.fromkeys(table, (0.0, 262_144.0))


def real_files():
    rows = {}
    for name, stretch in junk.DISTURBED.items():
        adata = tf.read(data_folder() / "ungated" / f"{name}.fcs")
        reason = tf.pp.clean(adata, remove=False, copy=True).obs["timeflow_qc"]
        ours, named = (reason == "unstable flow").to_numpy(), junk.within(stretch, adata.n_obs)
        rows[name] = reason.value_counts(normalize=True, sort=False).to_dict()
        rows[name] |= {
            "of stretch": ours[named].mean() if stretch else np.nan,
            "of rest": ours[~named].mean(),
        }
        if find_spec("peacoqc"):
            import peacoqc

            markers = adata[:, adata.var_names != "Original_ID"]
            theirs = ~np.array(peacoqc.run_qc(*peacoqc_inputs(markers)).good_cells)
            rows[name] |= {
                "PeacoQC": theirs.mean(),
                "its stretch": theirs[named].mean() if stretch else np.nan,
                "agreement": np.mean(ours == theirs),
            }
    print(f"\nPercent of events\n{(100 * pd.DataFrame(rows).T).round(1).to_string()}\n")
    blood = tf.pp.clean(tf.read(data_folder() / "batches"), remove=False, copy=True)
    both = (
        (blood.to_df()[["CD3", "CD66"]] > 30)
        .all(axis=1)
        .groupby(blood.obs["timeflow_qc"] == "doublet")
        .mean()
    )
    print(f"CD3+ CD66+ in blood: {both[True]:.0%} of the doublets, and {both[False]:.0%} of the other events")
    for name in ("originals/sample_masscyt.fcs", "cohort", "marrow_fcs"):
        adata = tf.read(data_folder() / name)
        print(f"{name} loses {1 - tf.pp.clean(adata, copy=True).n_obs / adata.n_obs:.2%}")


def peer(adata, files):
    """Do with PeacoQC what it can of the same work: margins, doublets and the flow, then drop the events."""
    import peacoqc

    kept = []
    for frame, channels, ranges in files:
        good = np.array(peacoqc.run_qc(frame, channels, ranges).good_cells)
        if "FSC-A" in frame.columns:
            good &= np.array(peacoqc.remove_margins(frame, [*channels, "FSC-A", "SSC-A"], ranges).mask)
            good &= np.array(peacoqc.remove_doublets(frame, ranges).mask)
        kept.append(good)
    adata._inplace_subset_obs(np.concatenate(kept))


def million_events(instrument, n_files):
    cells, _, detectors = junk.simulated_cells(750_000)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(n_files):
            own = cells[i::n_files].reset_index(drop=True)
            if instrument == "flow":
                simulated = junk.as_flow(own, seed=i)
            else:
                simulated = junk.as_mass(junk.with_mass_channels(own, i), detectors, seed=i)
            simulated.write(Path(folder, f"{i:03}.fcs"))
        return tf.read(folder)


def speed(order, n_files=1, clock=time.perf_counter):
    for instrument in ("flow", "mass"):
        adata = million_events(instrument, n_files)
        calls = {"flag": lambda own: tf.pp.clean(own, remove=False), "flag and remove": tf.pp.clean}
        if find_spec("peacoqc"):
            import peacoqc

            rows = adata.obs.groupby("sample", observed=True).indices
            files = [peacoqc_inputs(adata[own]) for own in rows.values()]
            calls["PeacoQC's flow check"] = lambda _, files=files: [peacoqc.run_qc(*file) for file in files]
            calls["all of PeacoQC, and remove"] = partial(peer, files=files)
        seconds = {
            name: min(timed(call, adata.copy(), clock=clock)[0] for _ in range(3))
            for name, call in calls.items()
        }
        if order:
            flagged = prepared(tf.pp.clean(adata, remove=False, copy=True))
            seconds["ordering"] = timed(tf.tl.pseudotime, flagged, int(flagged.X[:, 0].argmax()))[0]
        print(
            f"{instrument}, {adata.n_obs:,} events in {n_files} files: "
            + "; ".join(f"{k} {v:.2f} s" for k, v in seconds.items())
        )


def activation():
    folder = data_folder() / "activation"
    return tf.read(sorted(folder.glob("*.fcs")), panel=folder / "panel.csv")


def study():
    """Cut the debris of four files of one run, together and each alone."""
    events = activation()
    files = [events[events.obs["sample"] == name].copy() for name in events.obs["sample"].cat.categories]
    for name, parts in {"together": [events], "alone": files}.items():
        cleaned = [tf.pp.clean(part, remove=False, copy=True) for part in parts]
        obs = pd.concat([adata.obs for adata in cleaned])
        passed, debris, size = obs["timeflow_qc"] == "pass", obs["timeflow_qc"] == "debris", obs["FSC-A"]
        shares = {
            "small of those that stay": (size < 28_000)[passed],
            "debris of the large": debris[size > 35_000],
        }
        table = 100 * pd.DataFrame(shares, dtype=float).groupby(obs["sample"].astype(str)).mean()
        cuts = pd.concat(map(tf.get.cuts, cleaned)).pivot(index="file", columns="reason", values="cut")
        print(f"{name}\n{table.round(2).join(cuts.round())}")


def duplicates(n_runs=20):
    """Deal the events of real files out to eight tubes, clean these as files, and compare four with four."""
    events, folder = activation(), data_folder()
    sources = {name: events[events.obs["sample"] == name] for name in events.obs["sample"].cat.categories}
    sources |= {name: tf.read(folder / "ungated" / f"{name}.fcs") for name in ("Bcells1", "111", "Donor1")}
    for name, source in sources.items():
        findings, doubts = 0, Counter()
        for run in range(n_runs):
            rng = np.random.default_rng(run)
            adata = source[np.sort(rng.permutation(source.n_obs)[:24_000])].copy()
            tube = rng.integers(8, size=adata.n_obs)
            adata.obs["timeflow_file"] = adata.obs["sample"] = pd.Categorical(tube.astype(str))
            adata.obs["group"] = np.where(tube < 4, "control", "case")
            for step in (tf.pp.clean, tf.pp.transform, tf.pp.scale):
                step(adata)
            tf.tl.pseudotime(adata, int(adata.X.sum(axis=1).argmin()))
            tf.tl.compare(adata, "sample", "group", rng=run)
            findings += len(adata.uns["timeflow_compare"]["findings"]) > 0
            doubts.update(set(tf.get.doubts(adata).query("tool in ['clean', 'compare']")["kind"]))
        print(f"{name}: findings in {findings} of {n_runs} comparisons; doubts {dict(doubts)}", flush=True)


def figure():
    """Draw the manual's figure."""
    adata = tf.read([data_folder() / "ungated" / name for name in ("Donor1.fcs", "Donor2.fcs")])
    tf.pp.clean(adata)
    tf.pl.qc(adata, show=False)[0].figure.savefig(
        Path(__file__).parents[1] / "docs/images/cleaning.png", dpi=110
    )


if __name__ == "__main__":
    parts = {"removal": removal, "files": real_files, "ordering": ordering, "figure": figure}
    parts |= {"study": study, "duplicates": duplicates}
    parts |= {"many": lambda: speed(order=False, n_files=100, clock=time.process_time)}
    parts |= {"speed": lambda: speed(order=True), "peer": lambda: speed(order=False)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, removal, files and peer")
    chosen = parser.parse_args().part
    for part in [chosen] if chosen else ["removal", "files", "peer"]:
        parts[part]()
