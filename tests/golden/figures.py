"""The plots and tables of the golden files, and the numbers that each shows."""

import matplotlib.pyplot as plt
import numpy as np

# name: (file, function of tf.pl, its arguments)
PLOTS = {
    "trends": ("ordered", "trends", {"markers": ["CD34", "CD38"]}),
    "trends of groups": ("ordered", "trends", {"markers": ["CD34"], "key": "grouped"}),
    "heatmap": ("ordered", "heatmap", {"markers": ["CD34", "CD38"]}),
    "density": ("ordered", "density", {"key": "nsf"}),
    "paths": ("ordered", "paths", {"markers": ["CD34", "CD38"], "n_paths": 3, "key": "paper"}),
    "comparison": ("ordered", "compare", {"markers": ["CD34"], "lineages": False}),
    "projected trends": ("projected", "trends", {"markers": ["CD38"]}),
    "projected comparison": ("projected", "compare", {"markers": ["CD38"], "kind": "effects"}),
    "summaries": ("compared", "compare", {"markers": ["CD34"], "lineages": False}),
    "profiles": ("course", "profiles", {"genes": ["gene_1", "gene_2"]}),
    "capture times": ("course", "capture_times", {}),
    "chains": ("course", "convergence", {}),
    "bound": ("course", "convergence", {"key": "variational"}),
}
PLOTS_2 = {name: plot for name, plot in PLOTS.items() if name != "bound"} | {
    "tree": ("ordered", "lineages", {}),
    "batches": ("ordered", "batches", {}),
    "modules": ("genes", "modules", {}),
    "conditions": ("branching", "conditions", {}),
    "bound": ("branching", "convergence", {}),
}
# name: (file, function of tf.get, its arguments)
TABLES = {
    f"{function} of {file}": (file, function, {})
    for file, functions in {
        "ordered": ["density", "training", "pseudotime", "lineages", "fates", "tree", "ranking", "compare"],
        "projected": ["projection", "compare"],
        "compared": ["compare"],
        "genes": ["pseudotime", "ranking", "drivers", "modules"],
        "course": ["delorean", "genes", "profiles"],
        "branching": ["delorean", "genes", "conditions"],
    }.items()
    for function in functions
}


def table(frame):
    """Give each column as numbers, or else as text."""
    return {
        str(name): column.to_numpy(np.float32, na_value=np.nan)
        if column.dtype.kind in "fiub"
        else np.array(["" if missing else str(v) for v, missing in zip(column, column.isna(), strict=True)])
        for name, column in frame.items()
    }


def drawn(axes):
    """List the arrays behind the lines, sets of segments and images of a figure."""
    arrays = []
    for panel in np.ravel(axes):
        arrays += [line.get_xydata() for line in panel.lines]
        arrays += [np.ma.filled(image.get_array(), np.nan) for image in panel.images]
        arrays += [np.concatenate(c.get_segments()) for c in panel.collections if hasattr(c, "get_segments")]
    plt.close("all")
    return [np.asarray(array, np.float32) for array in arrays]
