"""Random chains of edits: a view, its files in each format, its items and its statistics all equal a plain model."""

import copy
import random
from fractions import Fraction

import numpy as np
import pytest
from support.helpers import VERSIONS, read_meta, stored_rows, stored_tasks
from support.oracles import assert_lerobot_sees, lerobot_reads
from support.rich_data import rich_dataset

import robonb as rb

BLUR = 9  # the mean error of a picture after several lossy codings; another frame's is about 45
RLDS_COLUMNS = {"is_first", "is_last", "is_terminal", "language_instruction"}
BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "task_index"}


def last_part(name):
    return name.rpartition(".")[2]


class Chain:
    """A view and its model. Each `edit_` method makes one random edit to both."""

    def __init__(self, days, seed, folder, formats):
        self.random, self.folder, self.formats, self.made = random.Random(seed), folder, formats, 0
        chosen = days[: self.random.choice([1, 2])]
        self.view = rb.concat([root for root, _ in chosen])
        self.model = copy.deepcopy(chosen[0][1])
        self.model.takes = [copy.deepcopy(take) for _, model in chosen for take in model.takes]

    def run(self, edits):
        for edit in edits:
            view, model = self.view, copy.deepcopy(self.model)
            print(edit)
            getattr(self, edit)()
            if len(self.model.without_discarded().rows) < 6 or len(self.model.takes) > 8:
                self.view, self.model = view, model

    def new(self, word):
        self.made += 1
        return f"{word}{self.made}"

    def column(self):
        return self.random.choice(list(self.model.joints))

    def camera(self, *kinds):
        return self.random.choice([name for name, kind in self.model.cameras.items() if kind in kinds or not kinds])

    def some(self, items):
        return self.random.sample(list(items), self.random.randint(1, len(items)))

    def position(self):
        return self.random.randrange(len(self.model.takes))

    def write(self, format):
        """The written folder and its model."""
        root = rb.write_dataset(self.view, self.folder / self.new("out"), format, num_workers=1).path
        model = copy.deepcopy(self.model.without_discarded() if format == "rlds" else self.model)
        model.written()
        if any(origin.format == "rlds" for origin in self.view.origins):  # its images become video
            model.exact.clear()
        return root, model

    def edit_reopen(self):
        root, self.model = self.write(self.random.choice(self.formats))
        self.view = rb.open_dataset(root)

    def edit_select(self):
        positions = self.some(range(len(self.model.takes)))
        self.view = self.view[positions]
        self.model.select(positions)

    def edit_slice(self):
        self.view = self.view[::-2]
        self.model.select(range(len(self.model.takes))[::-2])

    def edit_concat_a_part(self):
        position, count = self.position(), len(self.model.takes)
        length = len(self.model.takes[position].rows)
        start = self.random.randrange(length)
        stop = self.random.randint(start + 1, length)
        self.view = rb.concat([self.view, self.view[position][start:stop]])
        self.model.select([*range(count), position])
        self.model.drop_frames(lambda episode, at: episode == count and not start <= at < stop)

    def edit_drop_detected(self):
        period, width = self.random.randint(5, 9), self.random.randint(1, 2)
        self.view = self.view.drop_frames(lambda episode: np.arange(len(episode))[::-1] % period < width)
        lengths = [len(take.rows) for take in self.model.takes]
        self.model.drop_frames(lambda episode, at: (lengths[episode] - 1 - at) % period < width)

    def edit_drop_listed(self):
        position = self.position()
        frames = self.some(range(len(self.model.takes[position].rows)))[:4]
        self.view = self.view.drop_frames({position: frames})
        self.model.drop_frames(lambda episode, at: episode == position and at in frames)

    def edit_split_at_gaps(self):
        self.view = self.view.split_at_gaps()
        self.model.split_at_gaps()

    def edit_shift(self):
        name, by = self.random.choice([self.column(), self.camera()]), self.random.choice([-2, -1, 1, 2])
        self.view = self.view.shift(name, by)
        self.model.shift(name, by)

    def rules(self):
        actions = [name for name in self.model.joints if name.startswith("action")]
        return {name: self.random.choice(["first", "last", "sum", "mean"]) for name in actions}

    def edit_stride(self):
        rules = self.rules()
        self.view = self.view.resample(2, rules)
        self.model.resample(self.model.fps / 2, rules)

    def edit_fps(self):
        rules, fps = self.rules(), Fraction(int(self.model.fps * self.random.choice([0.4, 0.7, 0.85])))
        if fps:
            self.view = self.view.resample(fps=int(fps), actions=rules)
            self.model.resample(fps, rules)

    def edit_rename_column(self):
        old = self.column()
        new = self.new("action.v" if old.startswith("action") else "observation.v")
        self.view = self.view.rename({old: new})
        self.model.rename(old, new)

    def edit_rename_camera(self):
        old, new = self.camera(), self.new("view")
        self.view = self.view.rename({old: new})
        self.model.rename(old, new)

    def edit_drop_columns(self):
        columns = [name for name in self.model.joints if not name.startswith("action")]
        name = self.random.choice([*columns, self.camera()])
        if list(self.model.cameras.values()).count("colour") > 1 or self.model.cameras.get(name) != "colour":
            self.view = self.view.drop_columns(name)
            self.model.drop(name)

    def edit_select_joints(self):
        column = self.column()
        joints = self.some(self.model.joints[column])
        positions = [self.model.joints[column].index(joint) for joint in joints]
        self.view = self.view.select_joints(column, self.random.choice([joints, positions]))
        self.model.select_joints(column, joints)

    def edit_scale(self):
        column = self.column()
        joints = self.some(self.model.joints[column])
        given, by = self.random.choice([(-0.5, -0.5), ("degrees_to_radians", np.pi / 180)])
        self.view = self.view.scale(column, given, joints)
        self.model.scale(column, by, joints)

    def edit_with_column(self):
        column = self.column()
        name, joints = self.random.choice([column, self.new("extra")]), self.model.joints[column]

        def plus_position(episode):
            return (episode[column].T + np.arange(len(episode), dtype=np.float32)).T

        self.view = self.view.with_column(name, plus_position, None if name == column else joints)
        self.model.with_column(name, joints, lambda row, at: [value + at for value in row[column]])

    def map_frames(self, camera, transform, change):
        self.view = self.view.map_frames(transform, camera)
        self.model.map_frames(camera, change)

    def edit_crop(self):
        camera = self.camera()
        height, width = self.model.rows[0][camera].shape[:2]
        top, left, bottom, right = (self.random.choice([0, 2, 4, 5]) for _ in range(4))
        if min(height, width) >= 36:
            crop = rb.Crop(top, left, height - top - bottom, width - left - right)
            self.map_frames(camera, crop, lambda picture: picture[top : height - bottom, left : width - right])

    def edit_resize(self):
        camera, size = self.camera(), self.random.choice([(32, 48), (40, 40), (54, 70)])
        self.view = self.view.map_frames(rb.Resize(*size), camera)
        self.model.resize(camera, *size)

    def edit_rotate(self):
        turns = {
            90: lambda picture: picture.transpose(1, 0, 2)[::-1],
            180: lambda picture: picture[::-1, ::-1],
            -90: lambda picture: picture[::-1].transpose(1, 0, 2),
        }
        degrees = self.random.choice(list(turns))
        self.map_frames(self.camera(), rb.Rotate(degrees), turns[degrees])

    def edit_flip(self):
        flips = {"vertical": lambda picture: picture[::-1], "horizontal": lambda picture: picture[:, ::-1]}
        axis = self.random.choice(list(flips))
        self.map_frames(self.camera(), rb.Flip(axis), flips[axis])

    def edit_swap_red_blue(self):
        self.map_frames(self.camera("colour"), rb.SwapRedBlue(), lambda picture: picture[..., [2, 1, 0]])

    def edit_function(self):
        self.map_frames(self.camera("colour"), lambda pictures: 255 - pictures, lambda picture: 255 - picture)

    def edit_relabel_by_text(self):
        old, new = self.random.choice(self.model.rows)["task"], self.new("task ")
        self.view = self.view.relabel({old: new})
        self.model.relabel(lambda episode, task: new if task == old else task)

    def edit_relabel_by_position(self):
        position, new = self.position(), self.new("task ")
        self.view = self.view.relabel({position: new})
        self.model.relabel(lambda episode, task: new if episode == position else task)

    def edit_relabel_by_function(self):
        self.view = self.view.relabel(lambda episode: f"{episode.task} now")
        self.model.relabel(lambda episode, task: f"{task} now")

    def edit_annotate(self):
        position, grade = self.position(), self.random.randrange(100)
        self.view = self.view.annotate({"grade": {position: grade}})
        self.model.takes[position].facts["grade"] = grade

    def edit_discard(self):
        position = self.position()
        self.view = self.view.annotate({"discarded": {position: True}})
        self.model.takes[position].discarded = True

    def edit_with_info(self):
        self.model.robot_type = self.new("arm")
        self.view = self.view.with_info(robot_type=self.model.robot_type)


EDITS = [name for name in vars(Chain) if name.startswith("edit_")]


def edits_for(seed):
    """Three seeds in a row use every edit between them, and each reopens its files on the way."""
    shuffled = random.Random(seed // 3).sample(EDITS, len(EDITS))[seed % 3 :: 3]
    more = random.Random(seed)
    edits = [*shuffled, *more.sample(EDITS, 3), "edit_drop_detected", "edit_reopen"]
    return more.sample(edits, len(edits))


def assert_pictures(found, model, camera, rows):
    wanted = np.stack([row[camera] for row in rows])
    assert found.shape == wanted.shape, camera
    if model.cameras[camera] == "depth" or camera in model.exact:
        np.testing.assert_allclose(found, wanted, rtol=1e-6, err_msg=camera)
    else:
        assert np.abs(found.astype(int) - wanted).mean(axis=(1, 2, 3)).max() < BLUR, camera


def assert_values(found, wanted, name):
    wanted = np.array(wanted, float)
    np.testing.assert_allclose(np.reshape(found, wanted.shape), wanted, rtol=1e-5, atol=2e-3, err_msg=name)


def assert_described(dataset, model):
    assert (dataset.fps, dataset.info["robot_type"]) == (model.fps, model.robot_type)
    assert sorted(map(last_part, dataset.cameras)) == sorted(model.cameras)
    others = {"prompt", "next.done", "next.success", "next.reward"}
    assert set(dataset[0].columns) - BOOKKEEPING - RLDS_COLUMNS == {*model.joints, *others}
    assert {name: dataset.features[name]["names"] for name in model.joints} == model.joints
    for camera in dataset.cameras:
        assert tuple(dataset.features[camera]["shape"]) == model.rows[0][last_part(camera)].shape
    entries = {}
    for section, usual in (("state", "observation.state"), ("action", "action")):
        for name, entry in dataset.modality[section].items():
            column = entry.get("original_key", usual)
            entries[f"{section}.{name}"] = (column, model.joints[column][entry["start"] : entry["end"]])
    assert entries == model.entries
    assert all(entry["original_key"] in dataset.cameras for entry in dataset.modality["video"].values())


def assert_shows(dataset, model):
    assert_described(dataset, model)
    assert [len(episode) for episode in dataset] == [len(take.rows) for take in model.takes]
    for episode, take in zip(dataset, model.takes, strict=True):
        for name in model.joints:
            assert_values(episode[name], [row[name] for row in take.rows], name)
        assert {name: episode[name].tolist() for name in take.outcome()} == take.outcome()
        tasks = [row["task"] for row in take.rows]
        assert [episode.label("task", number) for number in episode["task_index"]] == tasks
        assert episode["prompt"].tolist() == tasks
        if "is_last" in episode:
            assert episode["is_last"].tolist() == episode["is_first"].tolist()[::-1] == take.outcome()["next.done"]
        spans = [(span.start, span.end, span.content["action_text"]) for span in episode.spans["action_config"]]
        assert spans == take.spans()
        facts = {key: value for key, value in episode.metadata.items() if key != "action_config" and value is not None}
        assert (facts, episode.discarded) == (take.facts, take.discarded)
        for camera in model.cameras:
            assert_pictures(episode.frames(camera), model, camera, take.rows)


def assert_stored(root, model):
    """The parquet files, read without robonb."""
    rows, tasks = stored_rows(root).to_pydict(), stored_tasks(root)
    for name in model.joints:
        assert_values(rows[name], [row[name] for row in model.rows], name)
    assert [tasks[number] for number in rows["task_index"]] == [row["task"] for row in model.rows]
    assert sorted(tasks) == sorted({row["task"] for row in model.rows})
    places = [(episode, at) for episode, take in enumerate(model.takes) for at in range(len(take.rows))]
    assert list(zip(rows["episode_index"], rows["frame_index"], strict=True)) == places
    assert_values(rows["timestamp"], [at / model.fps for _, at in places], "timestamp")


def assert_stats(view, root, model):
    """LeRobot's files keep discarded episodes, and its trainer reads them, so their statistics count them."""
    ours, stored = view.stats(remove_discarded=False), read_meta(root, "stats")
    cameras = {last_part(name): found for name, found in ours.items() if name in view.cameras}
    assert set(model.joints) <= set(stored)
    for name, found in stored.items():
        is_camera = last_part(name) in cameras
        for key in ("mean", "std") if is_camera else found:
            if not is_camera:
                np.testing.assert_allclose(ours[name][key], found[key], rtol=1e-5, atol=1e-6, err_msg=f"{name} {key}")
            else:  # measured on a sample of the frames
                np.testing.assert_allclose(cameras[last_part(name)][key], found[key], rtol=0.2, atol=0.04, err_msg=name)
    ours, rows = view.stats(), model.without_discarded().rows
    for name in model.joints:
        for key, measure in {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}.items():
            assert_values(ours[name][key], measure([row[name] for row in rows], axis=0), f"{name} {key}")


def assert_items(dataset, model):
    model, frames = model.without_discarded(), rb.FrameDataset(dataset, return_uint8=True)
    items = list(frames)
    assert [item["task"] for item in items] == [row["task"] for row in model.rows]
    places = [(episode, at) for episode, take in enumerate(model.takes) for at in range(len(take.rows))]
    assert [(item["episode_index"], item["frame_index"]) for item in items] == places
    assert [item["index"] for item in items] == list(range(len(places)))
    assert_values([item["timestamp"] for item in items], [at / model.fps for _, at in places], "timestamp")
    for name in model.joints:
        assert_values([item[name].numpy() for item in items], [row[name] for row in model.rows], name)
    for camera in dataset.cameras:
        pictures = np.stack([item[camera].permute(1, 2, 0).numpy() for item in items])
        assert_pictures(pictures, model, last_part(camera), model.rows)
    return [item["task_index"].item() for item in items]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    monday, tuesday = folder / "monday", folder / "tuesday"
    return [(monday, rich_dataset(monday)), (tuesday, rich_dataset(tuesday, (9, 12), first=5000))]


def chain_for(days, seed, folder, formats):
    chain = Chain(days, seed, folder, formats)
    chain.run(edits_for(seed))
    assert_shows(chain.view, chain.model)
    return chain


def written_and_checked(chain, format):
    root, model = chain.write(format)
    assert_shows(rb.open_dataset(root), model)
    if format != "rlds":
        assert_stored(root, model)
        assert_stats(chain.view, root, model)
    return root, model


@pytest.mark.parametrize("seed", range(6))
def test_what_is_written_is_what_the_view_shows(days, tmp_path, seed):
    chain = chain_for(days, seed, tmp_path, VERSIONS)
    for version in VERSIONS:
        written_and_checked(chain, version)


@pytest.mark.extras
@pytest.mark.parametrize("seed", range(6, 9))
def test_rlds_and_training_items_are_what_the_view_shows(days, tmp_path, seed):
    chain = chain_for(days, seed, tmp_path, ["rlds"])
    task_numbers = assert_items(chain.view, chain.model)
    root, model = written_and_checked(chain, "rlds")
    assert_items(rb.open_dataset(root), model)
    root, model = written_and_checked(chain, "v3.0")
    assert assert_items(rb.open_dataset(root), model) == task_numbers


def assert_tfds_reads(root, model):
    from support.rlds_data import tfds_episodes

    for (_, steps), take in zip(tfds_episodes(root), model.takes, strict=True):
        assert [step["language_instruction"].item().decode() for step in steps] == [row["task"] for row in take.rows]
        assert [step["is_terminal"] for step in steps] == take.outcome()["next.done"]
        for name in model.joints:
            [key] = {name, name.replace(".", "_", 1)} & steps[0].keys()  # `action` cannot also be a folder
            assert_values([step[key] for step in steps], [row[name] for row in take.rows], name)
        for camera in model.cameras:
            assert_pictures(np.stack([step[f"observation.{camera}"] for step in steps]), model, camera, take.rows)


@pytest.mark.full
def test_lerobot_and_tfds_read_what_the_views_show(days, tmp_path):
    written = {version: [] for version in VERSIONS}
    for seed in range(9, 12):
        chain = chain_for(days, seed, tmp_path / str(seed), [*VERSIONS, "rlds"])
        assert_items(chain.view, chain.model)
        assert_tfds_reads(*written_and_checked(chain, "rlds"))
        written["v3.0"].append((written_and_checked(chain, "v3.0")[0], chain.view))
        for camera in [name for name, kind in chain.model.cameras.items() if kind == "depth"]:
            chain.view = chain.view.drop_columns(camera)  # the lerobot of v2.1 knows no depth
            chain.model.drop(camera)
        written["v2.1"].append((written_and_checked(chain, "v2.1")[0], chain.view))
    for version, pairs in written.items():
        for found, (root, _) in zip(lerobot_reads(version, [root for root, _ in pairs]), pairs, strict=True):
            assert_lerobot_sees(found, rb.open_dataset(root))
