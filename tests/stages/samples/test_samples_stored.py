"""The samples of release 464c6c6 have captions in plain words, which a rerun replaces."""

import json
import shutil

import pytest
from support.helpers import REAL_DATA, contents

import robonb as rb


@pytest.mark.full
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_rerun_renews_the_captions_and_keeps_the_earlier_ones(tmp_path, overwrite):
    stored = shutil.copytree(REAL_DATA / "stored_464c6c6", tmp_path / "stored", copy_function=shutil.copyfile)
    for folder in [stored, *stored.rglob("*/")]:  # the original may be read-only
        folder.chmod(0o755)
    output = stored / "samples"
    sample = output / "cleaned_v21/policy/0"
    options = {"dataset_path": stored / "cleaned_v21", "output_dir": output, "model_mode": "policy", "num_samples": 1}
    before = contents(sample)

    result = rb.export_samples(overwrite=overwrite, **options)
    [aside] = output.glob("cleaned_v21.removed-*")
    moved = contents(aside / "policy/0")
    assert sorted(moved) == ["conditioning.json", "sample_args.json"] and str(aside) in result.summary()
    assert contents(sample) | moved == before
    assert json.loads(result.table["prompt"][0])["actions"] == [{"time": "0:00-0:02", "description": "pick."}]
    assert rb.export_samples(**options).written == 0

    (stored / "generated/cleaned_v21/policy").mkdir(parents=True)
    shutil.copy(sample / "video.mp4", stored / "generated/cleaned_v21/policy/0.mp4")
    scores = rb.export_samples(output_dir=output, model_mode="vision", generated_dir=stored / "generated")
    assert scores.table["ssim"].tolist() == [pytest.approx(1)]
