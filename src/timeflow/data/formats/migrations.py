"""Bring what an earlier release stored up to the present version. Nothing else knows of old layouts."""

import re
from collections.abc import Callable, Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from timeflow import keys
from timeflow.data.formats.schemas import (
    COURSE_REFERENCE,
    FILES,
    RECORD,
    REFERENCE,
    SUMMARY,
    SUMMARY_TABLE,
    Format,
)

Stored = Mapping[str, Any]
ROW_HASHES = "rows:"
"""Marks a fingerprint of version 1: the sum of the features' row hashes."""


def upgraded(stored: Stored, kind: Format, version: int, name: str) -> Stored:
    """Migrate the content of the file or ``uns`` entry with this `name`. `stored` is not changed."""
    if version > kind.version:
        raise ValueError(
            f"{name} has format version {version}, and this timeflow reads up to {kind.version}. "
            "Upgrade timeflow."
        )
    for step in range(version, kind.version):
        stored = _STEPS[kind.name, step](stored, name)
    return stored


def record_version(name: str, entry: Any) -> int | None:
    """Give the version of an ``uns`` entry, if it is a result of ours."""
    if not isinstance(entry, Mapping):
        return None
    if {"tool", "version", "outputs"} <= entry.keys():
        return int(entry["version"])
    return 1 if _tool_of_version_1(name, entry) else None


def _reference_1(stored: Stored, _: str) -> Stored:
    return {**stored, "flow": _flow_1(stored.get("flow")), "healthy": _sums_1(stored["healthy"])}


def _summary_1(stored: Stored, _: str) -> Stored:
    # The method is named so that these are never compared with files that were projected since.
    projection = {**stored["settings"]["projection"], "method": 1}
    return {
        **stored,
        "source": PureWindowsPath(stored["source"]).name,  # Windows' paths split at either kind of slash.
        "settings": {**stored["settings"], "projection": projection, "gating": {}},
        "checks": {**stored["checks"], **_checks_1(stored["checks"])},
        "warnings": [],
        "summary": _sums_1(stored["summary"]),
    }


def _summary_2(stored: Stored, _: str) -> Stored:
    unknown = np.full(len(stored["checks"]["sample"]), np.nan)
    return {**stored, "checks": {**stored["checks"], "junk_share": unknown}}


def _summary_table_1(stored: Stored, _: str) -> Stored:
    shape = len(stored["checks"]), len(stored["layout"]["lineages"]), -1
    sums = {name: stored["sums"][name].reshape(shape) for name in ("counts", "scatter")}
    return {
        "layout": {**stored["layout"], "aligned": False},
        "sums": _sums_1({**stored["sums"], **sums}),
        "checks": stored["checks"].assign(**_checks_1(stored["checks"])),
    }


def _sums_1(sums: Stored) -> Stored:
    """Spread each lineage's scatter evenly over its cells, and assume the most noise for their weights."""
    counts = sums["counts"]
    shares = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1e-300)
    return {**sums, "squared_weights": counts, "scatter": shares[..., None] * sums["scatter"][:, :, None]}


def _checks_1(checks: Stored) -> Stored:
    """Give the columns that version 1 lacked. All novel cells were kept off the trajectory."""
    texts = dict.fromkeys(
        ["novel_markers", "foreign_markers", "lacking_markers"], [""] * len(checks["novel_share"])
    )
    return {"foreign_share": checks["novel_share"], **texts}


def _files_1(stored: Stored, _: str) -> Stored:
    added: Stored = {
        "files": {"moved": ""},
        "channels": {"evidence": "", "scale": "", "top": 0.0, "cofactor": 0.0},
    }
    return {**stored, **{name: stored[name].assign(**added[name]) for name in added if name in stored}}


def _files_2(stored: Stored, _: str) -> Stored:
    added = {"workspace": "", "replaced": "", "origin": "", "clock_rate": 0.0}
    return {**stored, "files": stored["files"].assign(**added)} if "files" in stored else stored


def _flow_1(flow: Stored | None) -> Stored | None:
    """Give numbers to the linear layers, which had zuko's names. Its other buffers follow from the model."""
    if flow is None:
        return None
    weights = {
        name: array for name, array in flow.get("weights", {}).items() if not name.startswith("joint.flow.")
    }
    for name, array in flow.get("weights", {}).items():
        if found := re.fullmatch(r"joint\.flow\.transform\.transforms\.(\d)\.hyper\.(\d)\.(\w+)", name):
            weights[f"linear_{3 * int(found[1]) + int(found[2]) // 2}.{found[3]}"] = array
    return {**flow, "weights": weights}


def _reference_2(stored: Stored, _: str) -> Stored:
    return {**stored, "flow": _flow_2(stored.get("flow"))}


def _course_1(stored: Stored, _: str) -> Stored:
    """Give a course the normal priors and the exact axis that it was fitted with."""
    course = stored["course"]
    added = {
        "lattice": np.zeros(0),
        "strays": np.zeros((len(course["centres"]), 0)),
        "axis_sd": 0 * course["edges"],
    }
    return {**stored, "course": {**course, **added}}


def _record_2(entry: Stored, name: str) -> Stored:
    """Tell a flow that ``pseudotime`` trained unasked by the seed that it noted. Doubts were only logged."""
    record = {key: value for key, value in entry.items() if key != "cached_for_seed"}
    if "cached_for_seed" in entry:
        record["automatic"] = True
    if "flow" in entry:
        record["flow"] = _flow_2(entry["flow"])
    if "course" in entry:
        record["course"] = _course_1(entry, name)["course"]
    if (tool := entry["tool"]) == "modules":
        record["inputs"] = {**entry.get("inputs", {}), "uns": [keys.Keys(name.rpartition("_")[0]).trends]}
    if tool == "drivers":
        ranking = entry["ranking"]
        record["ranking"] = ranking.assign(fork=ranking["lineage"].map("{} vs the others".format))
    if tool in ("pseudotime", "lineages", "delorean", "project", "compare"):
        message = f"uns[{name!r}] is from a release that kept no doubts. Run tf.tl.{tool} again to see them."
        record["doubts"] = {"kind": ["unrecorded"], "message": [message]}
    return record


def _flow_2(flow: Stored | None) -> Stored | None:
    """Part the Real NVP's stacks into layers, whose matrices are outputs × inputs as in torch."""
    if flow is None:
        return None
    old = flow.get("weights", {})
    weights = {name: array for name, array in old.items() if not name.startswith("joint.")}
    for layer, matrix in enumerate(old.get("joint.mixing", [])):
        weights[f"mixing_{layer}.matrix"] = matrix
    for depth, stack in enumerate(["joint.first", "joint.second", "joint.last"]):
        for part, name in (("weight", stack), ("bias", f"{stack}_bias")):
            for layer, array in enumerate(old.get(name, [])):
                weights[f"linear_{3 * layer + depth}.{part}"] = np.ascontiguousarray(array.T)
    return {**flow, "weights": weights}


def _tool_of_version_1(name: str, entry: Stored) -> str | None:
    """Results did not name their tool, so go by what only that tool stored."""
    signs = {
        "pseudotime": ("", "format_version", "distances_key", "weights"),
        "density": ("_density", "format_version", "model"),
        "lineages": ("_lineages", "format_version", "leads_to"),
        "trends": ("_trends", "varm_keys", "params"),
        "project": ("_projection", "reference", "max_novelty"),
        "compare": ("_compare", "findings", "params"),
        "delorean": ("", "version", "captures", "diagnostics"),
    }
    return next(
        (t for t, (end, *own) in signs.items() if name.endswith(end) and entry.keys() >= set(own)), None
    )


def _record_1(entry: Stored, name: str) -> Stored:
    """Spell out what each tool read and wrote."""
    tool = _tool_of_version_1(name, entry)
    prefix = name if tool in ("pseudotime", "delorean") else name.rpartition("_")[0]
    params = {**entry.get("params", {}), **entry.get("input", {})}
    record: dict[str, Any] = {"tool": tool, "params": params} | (
        {"flow": _flow_1(entry["flow"])} if "flow" in entry else {}
    )
    inputs: dict[str, Any] = {"layer": params.get("layer", "")}

    def named(*parts: str) -> list[str]:
        return [f"{prefix}_{part}" for part in parts]

    times = named("pseudotime", "pseudotime_sd", "path_length", "bridged", "origin")
    match tool:
        case "density":
            layers = named("markers") if entry.get("transferred") else []
            outputs = {"obs": named("log_density"), "layers": layers}
        case "pseudotime":
            outputs = {"obs": times, "obsp": named("distances", "connectivities", "weights", "tree")}
        case "project":
            outputs = {"obs": times + named("novelty", "novel"), "layers": named("markers")}
            if "samples" in entry:
                record["samples"] = entry["samples"].assign(**_checks_1(entry["samples"]))
        case "lineages":
            inputs = {"obs": named("pseudotime")}
            outputs = {
                "obs": named("lineage", "weakly_attached"),
                "obsm": named("fate_probabilities", "branch_masks"),
            }
        case "delorean":
            ends = ("", "_sd", "_lower", "_upper", "_best")
            outputs = {
                "obs": named(*(f"pseudotime{end}" for end in ends), "capture", "rhat", "ess"),
                "obsm": named("draws"),
                "var": named("fitted", "psi", "omega", "peak"),
                "varm": named("profile", "profile_sd"),
            }
        case _:
            time = params["pseudotime_key"]
            fates = [slots.fate_probabilities for slots in (keys.Keys.of_pseudotime(time), keys.Keys())]
            inputs |= {
                "obs": [time],
                "obsm": fates if np.ndim(chosen := params.get("lineages", 1)) or chosen else [],
            }
            outputs = {"varm": list(entry.get("varm_keys", []))}
            record["n_cells"] = params.get("n_obs")
    if tool == "project" and "samples" in entry:
        record["n_cells"] = entry["samples"]["cells"].sum()
    if tool == "trends" and "ranking" in entry:
        curves = entry["ranking"].reindex(columns=["lineage", "group"], fill_value="").drop_duplicates()
        record |= {"lineages": list(curves["lineage"]), "groups": list(curves["group"])}
        record["supported"] = np.ones((len(curves), 1), bool)
        params |= {} if "lineage" in entry["ranking"] else {"lineages": False}
    if tool in ("density", "pseudotime"):
        inputs = {"obsm": [params["use_rep"]]} if "use_rep" in params else inputs | {"var": entry["features"]}
        record["fingerprint"] = ROW_HASHES + entry.get("fingerprint", "")
    return {**entry, **record, "inputs": inputs, "outputs": outputs}


_STEPS: dict[tuple[str, int], Callable[[Stored, str], Stored]] = {
    (REFERENCE.name, 1): _reference_1,
    (REFERENCE.name, 2): _reference_2,
    (COURSE_REFERENCE.name, 1): _course_1,
    (SUMMARY.name, 1): _summary_1,
    (SUMMARY.name, 2): _summary_2,
    (FILES.name, 1): _files_1,
    (FILES.name, 2): _files_2,
    (SUMMARY_TABLE.name, 1): _summary_table_1,
    (RECORD.name, 1): _record_1,
    (RECORD.name, 2): _record_2,
}
