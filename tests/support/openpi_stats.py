"""The statistics that openpi would get from the real lerobot's loader."""

import json

import numpy as np

from support.helpers import REPO
from support.oracles import run_oracle


def through_lerobot(version, root, horizon, mask):
    printed = run_oracle(version, REPO / "tests/oracle/openpi_samples.py", root, horizon, json.dumps(mask))
    return json.loads(printed.splitlines()[-1])


def assert_same_stats(found, expected):
    assert found.keys() == expected.keys() == {"state", "actions"}
    for key, stats in expected.items():
        assert found[key].keys() == stats.keys() == {"mean", "std", "q01", "q99"}
        for name, values in stats.items():
            np.testing.assert_allclose(found[key][name], values, rtol=1e-9, atol=1e-12, err_msg=f"{key} {name}")
