"""Timing a command, and the folder in which benchmarks keep their generated inputs."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

WORK = Path(os.environ.get("ROBONB_BENCH_DIR", Path(tempfile.gettempdir()) / "robonb-bench"))


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float  # the peak of the largest process

    def __str__(self):
        return f"{self.wall:.1f} s ({self.cpu:.1f} CPU s, {self.megabytes:.0f} MB)"


def measure(*command):
    before, start, peak = os.times(), time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                peak = max(peak, *(one.memory_info().rss for one in [process, *process.children()]))
                process.wait(0.05)
        wall, after = time.perf_counter() - start, os.times()
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(wall, cpu, peak / 1e6)
