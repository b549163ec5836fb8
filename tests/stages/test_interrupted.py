"""Each writing job is killed at random moments, runs out of room, and is started twice. A rerun then finishes it."""

import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.helpers import contents
from support.killed_jobs import CRASHED, FINISHED, REFUSED, ended, start
from support.writing_jobs import NAMES, assert_same_outcome, job, make_inputs

import robonb as rb

pytestmark = pytest.mark.full


def torment(name, inputs, folder):
    """Runs in a process of its own, which has imported everything but started no thread, and so can fork."""
    assert [getattr(rb, public) for public in dir(rb)] and threading.active_count() == 1
    import sentence_transformers  # noqa: F401
    from transformers import UMT5EncoderModel  # noqa: F401

    def run(output, **faults):
        return start(lambda: job(name, inputs, folder / output), **faults)

    assert ended(run("expected")) == FINISHED
    draw, kills = random.Random(name), 0
    for output in ("killed", "killed-again"):
        limit = 0
        while (code := ended(run(output, kill_at=(limit := limit + draw.randint(1, 25))))) == -signal.SIGKILL:
            kills += 1
        assert code in (FINISHED, REFUSED)  # it is refused if the last one had already finished
    assert kills >= 2
    codes = [ended(run("full", room=room)) for room in (300, 3000)]
    assert codes[0] == REFUSED and CRASHED not in codes and ended(run("full")) in (FINISHED, REFUSED)
    codes = list(map(ended, [run("twice"), run("twice")]))
    assert FINISHED in codes and CRASHED not in codes


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost_and_a_rerun_finishes(inputs, tmp_path, name):
    before = contents(inputs)
    done = subprocess.run([sys.executable, __file__, name, inputs, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for output in ("killed", "killed-again", "full", "twice"):
        assert_same_outcome(tmp_path / output, tmp_path / "expected")
    assert contents(inputs) == before


if __name__ == "__main__":
    torment(sys.argv[1], *map(Path, sys.argv[2:]))
