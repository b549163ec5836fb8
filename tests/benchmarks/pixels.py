"""Images to video, and a crop, beside lerobot 0.7.1 with the same encoder settings, on ten copies of the G1 set."""

import shutil
import sys

from benchmarks.edit import SETS, compare, prepare
from benchmarks.edit_jobs import CAMERA
from support.helpers import REAL_DATA, editing, encoded, table_path

import robonb as rb


def prepare_images(copies=10):
    """The same episodes in v3.0, with the camera as JPEG images in the tables."""
    if (SETS / "images").exists():
        return
    source, single = REAL_DATA / "v21_g1_av1_subset", SETS / "single-images"
    shutil.rmtree(single, ignore_errors=True)
    for folder in ("data", "meta"):
        shutil.copytree(source / folder, single / folder, copy_function=shutil.copyfile)
    for episode in rb.open_dataset(source):
        with editing(table_path(single, episode.episode_index)) as columns:
            columns[CAMERA] = encoded(episode.frames(CAMERA), "JPEG")
    with editing(single / "meta/info.json") as info:
        info["features"][CAMERA] = {"dtype": "image", "shape": [480, 640, 3], "names": ["height", "width", "channels"]}
    rb.write_dataset(rb.concat([single] * copies), SETS / "images", "v3.0")


if __name__ == "__main__":
    prepare()
    prepare_images()
    for job in sys.argv[1:] or ["images to video", "crop"]:
        compare(job, 1)
