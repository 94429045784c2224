import numpy as np
from anndata import AnnData

import timeflow as tf


def test_populations_have_their_sizes_and_scaled_means():
    group = np.repeat(["a", "b"], [30, 10])
    values = np.c_[3 * (group == "b"), np.ones(40)].astype(np.float32)
    table = tf.get.populations(AnnData(values, {"group": group}, {"var_names": ["CD34", "CD3"]}), "group")
    assert table.to_dict() == {"CD34": {("a", 30): 0, ("b", 10): 1}, "CD3": {("a", 30): 0, ("b", 10): 0}}
