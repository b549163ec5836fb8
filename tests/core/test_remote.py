import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import s3fs
from support import own_data
from support.helpers import REAL_DATA, VERSIONS, assert_holds, contents, dataset_in, editing, numbers_of, with_dropouts
from support.jobs import last_line, run_job
from support.rlds_data import numbered_droid, numbered_rlds
from support.s3 import KEY, SECRET, s3_server
from support.tiny_models import tiny_sentence_model

import robonb as rb
from robonb.core import mirror
from robonb.core.remote import afresh, input_path
from robonb.demo.numbered import numbered_dataset, read_numbers
from robonb.demo.teleop import teleop_demo
from robonb.demo.wan import tiny_wan
from robonb.media.decode import read_frames
from robonb.media.index import index_video

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def server():
    with s3_server() as bucket:
        yield bucket


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    """The standard credentials, a cache of the test's own, and an empty log."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    standard = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": server.url}
    own = {"XDG_CACHE_HOME": "cache", "AWS_CONFIG_FILE": "none", "AWS_SHARED_CREDENTIALS_FILE": "none"}
    for name, value in (standard | {name: str(tmp_path / value) for name, value in own.items()}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    s3fs.S3FileSystem.clear_instance_cache()
    server.log.clear()
    server.drop = lambda path, span: False
    server.put = lambda folder, bucket="private": server.upload(folder, f"{tmp_path.name}/{folder.name}", bucket)
    return server


@pytest.mark.parametrize("version", VERSIONS)
def test_exploring_fetches_only_what_is_looked_at_and_only_once(s3, tmp_path, version):
    url = s3.put(dataset_in(version, tmp_path / "monday", cameras=["top", "side"]))
    dataset = rb.open_dataset(url + "/")
    assert dataset.episodes["length"].tolist() == [12, 20, 16] and "monday" in dataset._repr_html_()
    assert not s3.downloads(".mp4") and len([path for path in s3.downloads() if "/data/" in path]) == 1
    assert read_numbers(dataset[1].frames("side", [3])) == [1003] and len(s3.downloads(".mp4")) == 1
    s3.log.clear()
    assert read_numbers(rb.open_dataset(url)[1].frames("side", [4])) == [1004] and not s3.log


def test_every_lerobot_job_takes_a_url(s3, tmp_path, capsys):
    root, kept = with_dropouts(tmp_path / "source/monday")
    (root / "README.md").write_text("About this recording.")
    url = s3.put(root)
    assert_holds(rb.clean(url), kept)
    assert (
        tmp_path / "monday_cleaned/README.md"
    ).read_text() == "About this recording." and " kB, from s3://" in capsys.readouterr().out
    assert_holds(rb.convert(url, "one", "v3.0", episodes=1, cache_dir="other"), numbers_of([40, 30])[1:])
    assert len([path for path in Path("other").rglob("*.mp4") if not path.is_symlink()]) == 2  # the first is looked at
    assert (
        rb.check(url, deep=True).ok
        and url in rb.check(url).verdicts["lerobot v3.0"].fix
        and rb.profile(url)["ok"].all()
    )
    s3.put(
        numbered_dataset(
            tmp_path / "source/tuesday", [5], first=9000, columns=[{"teleop.smpl_pose": np.ones((5, 3), np.float32)}]
        )
    )
    assert len(rb.open_dataset(rb.convert(url.replace("monday", "*day"), "both"))) == 4
    for refused in (
        lambda: rb.clean(url, in_place=True),
        lambda: rb.convert(root, url + "2"),
        lambda: rb.encode_latents(url),
    ):
        with pytest.raises(rb.ParameterError, match=r"Only a local|URL|bucket"):
            refused()
    assert rb.encode_latents(url, "latents", model=s3.put(tiny_wan(tmp_path / "wan")), height=32, width=32).written == 3
    assert rb.FrameDataset(url)[41]["action"][0] == 1001
    assert not [
        name
        for name in ("monday_cleaned", "latents")
        for path in Path(name).rglob("*.json*")
        if b"s3:" in path.read_bytes()
    ]


def test_every_rlds_job_takes_a_url(s3, tmp_path):
    numbered_rlds(tmp_path / "data", [3] * 6)
    numbered_droid(tmp_path / "data", [20, 20])
    (tmp_path / "data/ranges.json").write_text(
        '{"gs://lab/success/0/recordings/MP4--gs://lab/success/0/trajectory.h5": [[0, 7]]}'
    )
    url = s3.put(tmp_path / "data")
    dataset = rb.open_dataset(f"{url}/robot/1.0.0")
    assert (len(dataset), dataset.name) == (6, "robot") and not [path for path in s3.downloads() if "tfrecord" in path]
    assert read_numbers(dataset[5].frames("image", [0])) == [5000]
    assert (
        len(
            rb.export_oxe(
                url, "oxe_robot", "clips", max_trajectories=2, text_model=tiny_sentence_model(tmp_path / "model")
            )
        )
        == 2
    )
    assert sorted(path[-5:] for path in s3.downloads() if "tfrecord" in path) == ["00000", "00002"]
    assert_holds(rb.convert(f"{url}/robot", "lerobot", "v2.1", fps=5), numbers_of([3] * 6))
    assert rb.check(f"{url}/robot").ok and len(rb.prepare_droid(url, batch_size=64).loader) == 20
    assert len(rb.DroidLoader(url, 4, rb.RldsSource("droid", "1.0.1", 1, f"{url}/ranges.json"))) == 7


def test_a_listing_of_several_pages_is_whole(s3, tmp_path):
    for number in range(1005):
        s3.client.put_object(Bucket="private", Key=f"many/{number:04d}.txt", Body=b"%d" % number)
    s3.client.put_object(Bucket="private", Key="many/folder/", Body=b"")
    s3.client.put_object(Bucket="private", Key="many_more/0.txt", Body=b"")
    assert len(list(input_path("s3://private/many").iterdir())) == 1005
    assert (
        any("continuation-token" in path for _, path, _ in s3.log)
        and input_path("s3://private/many/1004.txt").read_text() == "1004"
    )


def test_a_dropped_connection_is_retried_and_a_failed_download_goes_on(s3, monkeypatch):
    monkeypatch.setattr(mirror, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    content, dropped = os.urandom(45_000), []
    s3.client.put_object(Bucket="private", Key="large.bin", Body=content)
    s3.drop = lambda path, span: (
        span == "bytes=30000-39999" or (span == "bytes=10000-19999" and not dropped and not dropped.append(1))
    )
    with pytest.raises(rb.RemoteError, match=r"large\.bin: the connection failed"):
        input_path("s3://private/large.bin")
    assert dropped and not [path for path in Path("cache").rglob("large.bin") if path.is_file()]
    s3.drop = lambda path, span: False
    s3.log.clear()
    assert input_path("s3://private/large.bin").read_bytes() == content
    assert [span for method, _, span in s3.log if method == "GET" and span] == [
        "bytes=30000-39999",
        "bytes=40000-44999",
    ]


def test_a_change_in_the_bucket_is_noticed_and_force_download_follows_it(s3, tmp_path):
    url = s3.put(root := numbered_dataset(tmp_path / "a/monday"))
    dataset, prefix = rb.open_dataset(url), url.removeprefix("s3://private/")
    dataset[0].frames("top")
    s3.put(numbered_dataset(tmp_path / "b/monday", [12, 9], first=500))
    for path in root.rglob("episode_000002.*"):
        s3.client.delete_object(Bucket="private", Key=f"{prefix}/{path.relative_to(root)}")
    with pytest.raises(rb.RemoteError, match=r"000001\.mp4 changed.*force_download"):
        dataset[1].frames("top")
    with pytest.raises(rb.RemoteError, match=r"000002\.parquet: there is no such file"):
        rb.write_dataset(dataset[2:].select_cameras([]), "out", skip_broken=True)
    assert_holds(rb.convert(url, "out", force_download=True), numbers_of([12, 9], 500))
    s3.log.clear()
    assert rb.check(url, force_download=True).ok and not s3.downloads()


@pytest.mark.parametrize("name", ["samples", "oxe", "latents"])
def test_a_job_lists_its_url_afresh_and_fetches_only_what_changed(s3, tmp_path, name):
    root = numbered_dataset(tmp_path / "monday", [17, 17])
    url, wan, text = s3.put(root), tiny_wan(tmp_path / "wan"), tiny_sentence_model(tmp_path / "text")
    episodes_used = {
        "samples": lambda out: rb.export_samples(dataset_path=url, output_dir=out, model_mode="policy").written,
        "oxe": lambda out: len(rb.export_oxe(url, "monday", out, text_model=text)),
        "latents": lambda out: rb.encode_latents(url, out, model=wan, height=32, width=32).written,
    }[name]
    assert episodes_used("first") == 2
    with editing(root / "meta/info.json") as info:
        info["discarded_episode_indices"] = [0]
    s3.put(root)
    s3.log.clear()
    assert episodes_used("second") == 1
    assert [Path(path).name for path in s3.downloads()] == ["info.json"]


def test_a_job_lists_each_place_once_and_forgets_what_is_gone(s3, tmp_path):
    url = s3.put(numbered_droid(tmp_path / "data", [30, 30]).parents[1])
    assert len(rb.prepare_droid(url, None, "first", batch_size=1024, image_size=8).loader) == 40
    s3.put(numbered_droid(tmp_path / "new/data", [30, 30, 30]).parents[1])
    s3.log.clear()
    assert len(rb.prepare_droid(url, None, "second", batch_size=1024, image_size=8).loader) == 60
    assert len([path for _, path, _ in s3.log if "list-type" in path]) == 1
    for day in ("monday", "tuesday"):
        s3.client.put_object(Bucket="private", Key=f"days/{day}/meta/info.json", Body=b"{}")
    input_path("s3://private/days")
    s3.client.delete_object(Bucket="private", Key="days/monday/meta/info.json")
    with afresh():
        assert os.listdir(input_path("s3://private/days")) == ["tuesday"]


def test_a_job_fetches_a_web_file_again_only_if_its_etag_changed(s3):
    s3.client.put_object(Bucket="public", Key="segments.csv", Body=b"first", ACL="public-read")
    url = f"{s3.url}/public/segments.csv"
    assert input_path(url).read_text() == "first"
    with afresh():
        assert input_path(url).read_text() == "first" and len(s3.downloads(".csv")) == 1
    s3.client.put_object(Bucket="public", Key="segments.csv", Body=b"other", ACL="public-read")
    assert input_path(url).read_text() == "first"
    with afresh():
        assert input_path(url).read_text() == "other"


def test_what_is_missing_or_too_large_is_named(s3, tmp_path, monkeypatch):
    for url in ("s3://private/nothing/here", "s3://nobucket/data"):
        with pytest.raises(rb.RemoteError, match=f"{url}: there is no such"):
            rb.open_dataset(url)
    for url in ("s3://private/../etc", f"s3://{KEY}:{SECRET}@private/data"):
        with pytest.raises(rb.ParameterError, match="without") as refusal:
            rb.open_dataset(url)
        assert SECRET not in str(refusal.value)
    dataset = rb.open_dataset(s3.put(numbered_dataset(tmp_path / "monday")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    with pytest.raises(rb.RemoteError, match=r"needs [\d.]+ kB, but .* has 5 kB free"):
        rb.write_dataset(dataset, "out")
    assert not s3.downloads(".mp4")


def test_credentials_of_each_kind(s3, tmp_path, monkeypatch):
    root = numbered_dataset(tmp_path / "monday")
    private, public = s3.put(root), s3.put(root, "public")
    for at, key in enumerate(["AKIAWRONGKEY", None]):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key) if key else [
            monkeypatch.delenv(f"AWS_{name}") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
        ]
        s3fs.S3FileSystem.clear_instance_cache()
        with pytest.raises(rb.RemoteError, match="access is denied") as refusal:
            rb.open_dataset(private, cache_dir=f"cache{at}")
        assert "AKIA" not in str(refusal.value) and refusal.value.__suppress_context__
        assert read_numbers(rb.open_dataset(public, cache_dir=f"cache{at}")[2].frames("top", [0])) == [2000]

    with monkeypatch.context() as signed_in:  # after the public bucket, the private one is still read with a key
        signed_in.setenv("AWS_ACCESS_KEY_ID", KEY)
        signed_in.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        s3fs.S3FileSystem.clear_instance_cache()
        assert read_numbers(rb.open_dataset(private, cache_dir="cache1")[1].frames("top", [0])) == [1000]

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    Path("key.json").write_text("\ufeff" + s3.credentials() + "\r\n")
    Path("wrong.json").write_text(s3.credentials("AKIAWRONGKEY"))
    as_google = private.replace("s3://", "gs://")
    with pytest.raises(rb.RemoteError, match="access is denied"):
        rb.open_dataset(as_google, credentials="wrong.json")
    assert rb.open_dataset(as_google, credentials="key.json")[1]["action"][0, 0] == 1000
    Path("settings.ini").write_text("[robonb]\ncredentials = key.json\n")
    assert rb.check(as_google).ok
    monkeypatch.setenv("COSMOS_GCP_CHECKPOINT_CREDS", base64.b64encode(s3.credentials().encode()).decode())
    assert len(rb.open_dataset(private, credentials="wrong.json", cache_dir="fresh")) == 3


def test_jobs_take_a_file_of_credentials(s3, tmp_path, monkeypatch):
    numbered_droid(tmp_path / "data", [20, 20])
    url = s3.put(tmp_path / "data")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAWRONGKEY")
    s3fs.S3FileSystem.clear_instance_cache()
    Path("key.json").write_text(s3.credentials())
    report = rb.prepare_droid(url, batch_size=1024, image_size=8, filter_idle=False, credentials="key.json")
    assert len(report.loader) == 40
    options = {"model_mode": "policy", "num_samples": 1, "credentials": "key.json", "cache_dir": "fresh"}
    assert rb.export_samples(dataset_path=f"{url}/droid", output_dir="samples", **options).written == 1


def test_two_processes_fetch_each_file_once(s3, tmp_path):
    url = s3.put(root := numbered_dataset(tmp_path / "monday", [6] * 12))
    script = f"import robonb as rb; assert rb.check({url!r}, deep=True).ok"
    assert [process.wait() for process in [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]] == [
        0,
        0,
    ]
    assert len(s3.downloads()) == len(set(s3.downloads())) == len(contents(root)) and contents(
        input_path(url)
    ) == contents(root)


@pytest.mark.parametrize("name", ["demo", "g1"])
def test_samples_are_the_same_from_a_bucket_and_match_the_source(s3, tmp_path, name):
    root = teleop_demo(tmp_path / "demo") if name == "demo" else REAL_DATA / "v21_g1_av1_subset"
    options = {"sample_stride": 500, "sample_name": name, "dataset_kwargs": {"max_action_dim": 300}}
    local = rb.export_samples(dataset_path=root, output_dir="local", **options)
    rb.export_samples(dataset_path=s3.put(root), output_dir="remote", **options)
    assert contents(Path("local")) == contents(Path("remote")) and len(local.samples) >= 9
    source, windows = rb.open_dataset(root), local.samples.readers[0].dataset
    for arguments, batch in local.samples:
        episode, start, folder = (
            source[batch["episode_index"].item()],
            batch["start_frame"].item(),
            Path("remote", arguments.name),
        )
        stored = read_frames(index_video(folder / "video.mp4"), range(17))
        assert np.array_equal(stored[:, :480, :640], episode.frames(windows.camera, range(start, start + 17)))
        recorded = np.hstack([episode[key].reshape(len(episode), -1) for key in windows.action_keys])
        assert np.array_equal(np.load(folder / "action_recorded.npy"), recorded[start : start + 16].astype(np.float32))


def test_a_config_in_a_bucket_finds_its_experiments(s3, tmp_path):
    (tmp_path / "run/experiment").mkdir(parents=True)
    (tmp_path / "run/config.yaml").write_text("dataloader_train: {dataset: {_target_: support.own_data.Clips}}")
    (tmp_path / "run/experiment/x.yaml").write_text("# @package _global_\ndataloader_train: {dataset: {root: /x}}")
    assert rb.eval_samples(f"{s3.put(tmp_path / 'run')}/config.yaml", experiment="x").label == "x"


def test_a_job_leaves_no_secret_behind(s3, tmp_path, monkeypatch):
    url = s3.put(numbered_dataset(tmp_path / "monday")).replace("s3://", "gs://")
    config = "dataloader_train: {dataset: {_target_: own_data.Files, root: /cluster/monday/, credential_path: x}}"
    Path("config.yaml").write_text(config)
    shutil.copy(own_data.__file__, tmp_path)
    options = ["-p", "config_file", "config.yaml", "-p", "output_dir", "out", "-p", "dataset_split", "train"]
    options += ["-y", f"gcs_path_map: {{/cluster/monday: '{url}'}}", "-p", "gcs_credentials", "key.json"]
    for key, exit_code in (("AKIAWRONGKEY", 1), (KEY, 0)):
        Path("key.json").write_text(s3.credentials(key))
        code, shown, _ = run_job("samples", tmp_path, *options)
        assert code == exit_code and ("access is denied" in last_line(shown) if code else "Wrote 9 samples" in shown)
        left = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != "key.json"]
        assert not [text for text in [shown.encode(), *left] if SECRET.encode() in text or key.encode() in text]
