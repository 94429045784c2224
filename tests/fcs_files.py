"""A slow, plain writer of FCS files, independent of the package's own."""

import struct

import numpy as np

import timeflow as tf
from timeflow.cytometry.files.fcs import open_data_set

FLOW_PANEL = {
    "FSC-A": "",
    "SSC-A": "",
    "FITC-A": "CD3",
    "PE-A": "CD4",
    "APC-A": "LIVE/DEAD",
    "BV421-A": "",
    "Time": "",
}
DYES = ["FITC-A", "PE-A", "APC-A", "BV421-A"]


def fcs_bytes(
    values, panel, keywords=None, *, kind="F", bits=None, big_endian=False, version="3.1", data=None
):
    """`panel` maps detectors to stains. A keyword set to None is left out. `data` are other bytes."""
    values = np.asarray(values).reshape(-1, len(panel))
    bits = bits or [64 if kind == "D" else 32] * len(panel)
    if data is None and kind == "I":
        order = "big" if big_endian else "little"
        cells = (int(v).to_bytes(n // 8, order) for row in values for v, n in zip(row, bits, strict=True))
        data = b"".join(cells)
    elif data is None:
        data = struct.pack(f"{'>' if big_endian else '<'}{values.size}{kind.lower()}", *values.ravel())
    text = {
        "$BYTEORD": "4,3,2,1" if big_endian else "1,2,3,4",
        "$DATATYPE": kind,
        "$MODE": "L",
        "$NEXTDATA": 0,
        "$PAR": len(panel),
        "$TOT": len(values),
    }
    for n, ((detector, stain), width) in enumerate(zip(panel.items(), bits, strict=True), 1):
        top = 2 ** min(width, 32) if kind == "I" else 262144
        text |= {f"$P{n}N": detector, f"$P{n}S": stain or None, f"$P{n}B": width, f"$P{n}R": top}
        text[f"$P{n}E"] = "0,0"
    start = 8192
    end = start + len(data) - 1
    text |= {"$BEGINDATA": start, "$ENDDATA": end} | (keywords or {})
    words = [str(word).replace("/", "//") for pair in text.items() if pair[1] is not None for word in pair]
    segment = ("/" + "/".join(words) + "/").encode()
    offsets = "".join(f"{n:>8}" for n in (58, 57 + len(segment), start, end, 0, 0))
    return (f"FCS{version}    {offsets}".encode() + segment).ljust(start) + data


def with_stains(path, values, stains, keywords=None):
    """Write a file whose detectors are FL1-A, FL2-A and so on."""
    return write_fcs(path, values, {f"FL{n}-A": stain for n, stain in enumerate(stains, 1)}, keywords)


def write_fcs(path, *arguments, **options):
    path.write_bytes(fcs_bytes(*arguments, **options))
    return path


def all_channels(path, **options):
    """Read every channel through the public reader, in the file's order."""
    adata = tf.read(path, **options)
    table = adata.to_df().join(adata.obs)
    names = adata.uns["timeflow_files"]["channels"].set_index("detector")["name"]
    detectors = open_data_set(path).channel_keywords("N")
    detectors = [
        f"{name} uncompensated" if f"*{name}" in detectors else name.lstrip("*") for name in detectors
    ]
    return table[names[detectors]].to_numpy(float)


def spillover_keyword(detectors, matrix):
    return ",".join(map(str, [len(detectors), *detectors, *np.ravel(matrix)]))


def flow_events(n_events=300, seed=0):
    """Simulate true intensities for FLOW_PANEL: some bright cells among dim ones."""
    rng = np.random.default_rng(seed)
    shape = (n_events, len(FLOW_PANEL))
    values = rng.normal(0, 80, shape) + (rng.random(shape) < 0.3) * rng.lognormal(9, 0.7, shape)
    values[:, -1] = np.arange(n_events)
    return values.astype(np.float32)


def write_spilled(path, spill=0.2, seed=0):
    """Write simulated flow events with spillover. Return the true values, and the matrix."""
    true = flow_events(seed=seed)
    matrix = np.eye(4) + spill * np.random.default_rng(seed).random((4, 4)) * (1 - np.eye(4))
    measured = true.copy()
    measured[:, 2:6] = true[:, 2:6] @ matrix
    write_fcs(path, measured, FLOW_PANEL, {"$SPILLOVER": spillover_keyword(DYES, matrix)})
    return true, matrix
