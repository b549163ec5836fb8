import numpy as np
import pytest

import robonb as rb

ROWS = {"A": [1, 2], "B": [3, 4], "C": [5, 6], "0": [0, 0], "-": [-0.0, 0], "N": [np.nan, 0], "I": [np.inf, 1]}


@pytest.mark.parametrize(
    ("rows", "kept"),
    {
        "ABBB0C": [0, 1, 5],
        "AB0": [0, 1],
        "ABBC": [0, 1, 2, 3],
        "ABB": [0, 1, 2],
        "A0B": [2],
        "AAA0B": [4],
        "A0BB0": [2],
        "ANN0": [0, 1, 2],
        "AII0": [0, 1, 2],
        "ABB-C": [0, 1, 4],
        "000": [],
        "": [],
    }.items(),
)
def test_the_rule(rows, kept):
    poses = np.array([ROWS[row] for row in rows], np.float32).reshape(-1, 2)
    assert np.flatnonzero(~rb.stale_mask(poses)).tolist() == kept


def test_poses_are_compared_as_float32():
    assert rb.stale_mask([[2.0], [1.0], [1.0 + 1e-12], [1e-60]]).tolist() == [False, False, True, True]


def row_by_row(poses, valid):
    stale = np.zeros(len(poses), bool)
    for row in np.flatnonzero(~poses.any(axis=1) & ~valid):
        stale[row] = True
        while (row := row - 1) >= 0 and not valid[row] and (row == 0 or (poses[row] == poses[row - 1]).all()):
            stale[row] = True
    return stale


def test_random_episodes_agree_with_a_plain_loop():
    random = np.random.default_rng(0)
    for _ in range(1000):
        poses = np.array([ROWS[row] for row in random.choice(list("AAAB00N"), random.integers(1, 15))])
        valid = random.random(len(poses)) < random.choice([0, 0.3])
        assert rb.stale_mask(poses, valid).tolist() == row_by_row(poses, valid).tolist()
