"""What the `rlds` extra does by itself, and how robonb treats a TensorFlow that belongs to a trainer."""

import subprocess
import sys

import pytest

WITHOUT_EITHER = """
import sys
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in ("tensorflow", "cv2") else find_spec(name, *where)

import numpy as np
import pytest
import robonb as rb
from robonb.demo.droid import droid_demo

source = rb.open_dataset(droid_demo(Path("tfds"), lengths=[30, 20]), fps=15)
rb.prepare_droid("tfds", output_dir="assets", batch_size=4)
rb.write_dataset(source[[1]], "videos", "v3.0")

exact = np.arange(20) / 7
view = rb.open_dataset("videos").with_column("exact", lambda episode: exact)
copy = rb.open_dataset(rb.write_dataset(view, "copy/1.0.0", "rlds").path)
assert np.array_equal(copy[0]["exact"].ravel(), view[0]["exact"].ravel()) and copy[0]["exact"].dtype == np.float64
assert copy[0].frames("wrist_image_left").shape == (20, 180, 320, 3) and rb.check("copy/1.0.0").ok

with pytest.raises(rb.RobonbError, match=r"robonb\\[opencv\\]"):
    rb.DroidLoader("tfds", 4, image_size=224)
with pytest.raises(rb.RobonbError, match=r"robonb\\[tensorflow\\]"):
    rb.DroidLoader("tfds", 4).to_tf()
"""

STAND_IN = """
from unittest.mock import MagicMock
config, data, nest, device, TensorSpec, uint8 = (MagicMock() for _ in range(6))
config.list_physical_devices.return_value = ["gpu"]
"""

TO_TF = """
from unittest.mock import MagicMock
from robonb.stages.droid.to_tf import droid_tf_data
droid_tf_data(MagicMock(image_shapes=[(8, 8, 3)] * 2))
import tensorflow as tf
assert tf.data.Dataset.from_generator.called and not tf.config.mock_calls
"""

DECODING = """
from unittest.mock import call
from robonb.core.extras import tensorflow_on_cpu
with tensorflow_on_cpu() as tf:
    tf.device.assert_called_once_with("/CPU:0")
assert tf.config.mock_calls == [call.list_physical_devices("GPU"), call.experimental.set_memory_growth("gpu", True)]
"""


def run(script, folder):
    command = [sys.executable, "-c", f"from pathlib import Path\n{script}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_rlds_is_read_and_written_without_tensorflow_and_opencv(tmp_path):
    done = run(WITHOUT_EITHER, tmp_path)
    assert "tensorflow" not in (done.stdout + done.stderr).lower()


@pytest.mark.parametrize("script", [TO_TF, DECODING], ids=["to_tf", "decoding"])
def test_tensorflow_keeps_its_gpus(tmp_path, script):
    (tmp_path / "tensorflow.py").write_text(STAND_IN)
    run(script, tmp_path)
