import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from timeflow.data.captures import read_captures


def read(labels):
    return read_captures(AnnData(obs=pd.DataFrame({"when": labels}).rename(index=str)), "when")


def ordered(labels):
    return pd.Categorical(labels, labels, ordered=True)


@pytest.mark.parametrize(
    ("labels", "times", "unit"),
    [
        ([24, 0, 6], [24, 0, 6], ""),
        (np.float32([0.1, 0.3]), [0.1, 0.3], ""),
        (pd.Categorical([3, 1], [3, 2, 1]), [3, 1], ""),
        (["24h", "6 h", "0", " 120 Hours", "-2hr"], [24, 6, 0, 120, -2], "h"),
        (["D2", "day 10", "Day_1", "3d"], [2, 10, 1, 3], "d"),
        (["E7.5", "E10.5", "e8"], [7.5, 10.5, 8], "E"),
        (["30min", "2h", "D1", "24h"], [30, 120, 1_440, 1_440], "min"),
        (["0", "30m", "1h"], [0, 30, 60], "min"),
        (["2020-01-03", "2020-01-01 12:00", "2020-01-01"], [48, 12, 0], "h"),
        (["T0", "T24"], [0, 24], ""),
        (["time_6h", "24hpf"], [6, 24], "h"),
        (ordered(["G1", "S", "G2/M"]), [0, 1, 2], ""),
        (ordered(["E18.5", "P0", "P7"]), [0, 1, 2], ""),
        (ordered(["0h", "1h", "24h"]), [0, 1, 24], "h"),
        (pd.to_timedelta(["1D", "6h"]), [24, 6], "h"),
        (pd.to_datetime(["2020-01-03", "2020-01-01"]), [48, 0], "h"),
    ],
)
def test_times_are_read(labels, times, unit):
    captures = read(labels)
    assert (captures.times[captures.codes].tolist(), captures.unit) == (times, unit)
    assert captures.times.tolist() == sorted(set(times))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0h", "control", "late"], r"not times: \['control', 'late'\]"),
        (["E18.5", "P0"], r"do not convert.*E18\.5.*P0"),
        (["6", "2d"], "do not convert"),
        (["3m", "1d", "12h"], "do not convert"),
        (["2020-02-30", "2020-03-01"], "do not exist.*02-30"),
        (["donor1", "donor2"], "donor1"),
        (["day-1", "day-2"], "day-1"),
        (["1,5h", "0-2h"], "0-2h.*1,5h"),
        ([True, False], "not times"),
        (ordered(["12h", "24h", "6h"]), "contradicts"),
        ([1.0, np.nan, np.nan], "2 cells have no capture time"),
        ([1.0, np.inf], "infinite"),
        (np.arange(1_001), "limit of 1,000"),
    ],
)
def test_ambiguous_times_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        read(labels)


def test_a_setting_is_spread_over_the_captures():
    captures, default = read(["1h", "0h", "4h"]), np.ones(3)
    assert captures.per_capture(2, default).tolist() == [2, 2, 2]
    assert captures.per_capture([2, 3, 4], default).tolist() == [2, 3, 4]
    assert captures.per_capture({"4h": 5, 0: 3}, default).tolist() == [3, 1, 5]
    with pytest.raises(KeyError, match="no capture time '2h'"):
        captures.per_capture({"2h": 1}, default)
    with pytest.raises(ValueError, match="one for each"):
        captures.per_capture([1, 2], default)
