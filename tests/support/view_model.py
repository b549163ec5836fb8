"""What each edit should do, said with lists of rows. It shares no code with robonb's edits."""

import copy
import math
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby

import numpy as np
from PIL import Image


@dataclass
class PlannedEpisode:
    """An episode. A row holds each column and camera, and its `task`, its `step` (a span) and its `stretch`."""

    rows: list
    succeeded: bool
    facts: dict = field(default_factory=dict)
    discarded: bool = False

    def stretches(self):
        return [list(rows) for _, rows in groupby(self.rows, lambda row: row["stretch"])]

    def outcome(self):
        last = [row is self.rows[-1] for row in self.rows]
        won = [is_last and self.succeeded for is_last in last]
        return {"next.done": last, "next.success": won, "next.reward": [float(one) for one in won]}

    def spans(self):
        found, start = [], 0
        for step, rows in groupby(self.rows, lambda row: row["step"]):
            end = start + len(list(rows))
            found.append((start, end, step))
            start = end
        return found


@dataclass
class Model:
    """A dataset. Cameras go by their last part, and an entry of modality.json is a column and some joints."""

    takes: list
    joints: dict
    cameras: dict  # to "colour" or "depth"
    entries: dict
    fps: Fraction = Fraction(30)
    robot_type: str = "arm"
    exact: set = field(default_factory=set)  # the cameras that nothing lossy has touched

    @property
    def rows(self):
        return [row for take in self.takes for row in take.rows]

    def select(self, positions):
        self.takes = [copy.deepcopy(self.takes[at]) for at in positions]

    def without_discarded(self):
        kept = copy.copy(self)
        kept.takes = [take for take in self.takes if not take.discarded]
        return kept

    def _drop_empty(self):
        self.takes = [take for take in self.takes if take.rows]

    def drop_frames(self, goes):
        for position, take in enumerate(self.takes):
            kept, cuts = [], 0
            for at, row in enumerate(take.rows):
                if goes(position, at):
                    cuts += 1
                else:
                    kept.append(row | {"stretch": (row["stretch"], cuts)})
            take.rows = kept
        self._drop_empty()

    def split_at_gaps(self):
        pieces = []
        for take in self.takes:
            for rows in take.stretches():
                has_the_end = rows[-1] is take.rows[-1]
                pieces.append(PlannedEpisode(rows, take.succeeded and has_the_end, dict(take.facts), take.discarded))
        self.takes = pieces

    def shift(self, name, by):
        for take in self.takes:
            shifted = []
            for rows in take.stretches():
                shifted += [
                    row | {name: rows[at + by][name]} for at, row in enumerate(rows) if 0 <= at + by < len(rows)
                ]
            take.rows = shifted
        self._drop_empty()

    def resample(self, fps, rules):
        combine = {"first": lambda values: values[0], "last": lambda values: values[-1], "sum": sum}
        combine["mean"] = lambda values: sum(values) / len(values)
        for take in self.takes:
            thinned = []
            for rows in take.stretches():
                nearest = [math.floor(tick * self.fps / fps + Fraction(1, 2)) for tick in range(len(rows))]
                starts = [at for at in nearest if at < len(rows)]
                for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                    row = dict(rows[start])
                    for name, rule in rules.items():
                        joints = zip(*(one[name] for one in rows[start:end]), strict=True)
                        row[name] = [combine[rule](values) for values in joints]
                    thinned.append(row)
            take.rows = thinned
        self.fps = fps

    def rename(self, old, new):
        for row in self.rows:
            row[new] = row.pop(old)
        kinds = self.cameras if old in self.cameras else self.joints
        kinds[new] = kinds.pop(old)
        if old in self.exact:
            self.exact.add(new)
        for name, (column, joints) in self.entries.items():
            self.entries[name] = (new if column == old else column, joints)

    def drop(self, name):
        (self.cameras if name in self.cameras else self.joints).pop(name)
        self.entries = {key: entry for key, entry in self.entries.items() if entry[0] != name}

    def select_joints(self, name, joints):
        for row in self.rows:
            row[name] = [row[name][self.joints[name].index(joint)] for joint in joints]
        self.joints[name] = joints
        for key, (column, group) in list(self.entries.items()):
            if column == name:
                left = [joint for joint in group if joint in joints]
                self.entries[key] = (name, left)
                if not left or joints[joints.index(left[0]) :][: len(left)] != left:
                    del self.entries[key]

    def scale(self, name, by, joints):
        for row in self.rows:
            pairs = zip(self.joints[name], row[name], strict=True)
            row[name] = [value * by if joint in joints else value for joint, value in pairs]

    def with_column(self, name, joints, value):
        for take in self.takes:
            for at, row in enumerate(take.rows):
                row[name] = value(row, at)
        self.joints[name] = joints

    def map_frames(self, camera, change):
        for row in self.rows:
            row[camera] = change(row[camera])

    def resize(self, camera, height, width):
        def nearest(picture):
            rows = [at * picture.shape[0] // height for at in range(height)]
            return picture[rows][:, [at * picture.shape[1] // width for at in range(width)]]

        def blended(picture):
            return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))

        self.map_frames(camera, nearest if self.cameras[camera] == "depth" else blended)

    def relabel(self, new_task):
        for position, take in enumerate(self.takes):
            for row in take.rows:
                row["task"] = row["prompt"] = new_task(position, row["task"])

    def written(self):
        """Files do not remember cuts."""
        for row in self.rows:
            row["stretch"] = 0
