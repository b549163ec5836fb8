"""Stands in for `uv run python -m robometer...preprocess_datasets`, up to the point where it has opened every clip."""

import argparse
import json
import os
import sys

import av
import datasets
import yaml

assert sys.argv[1:5] == ["run", "python", "-m", "robometer.data.scripts.preprocess_datasets"]
parser = argparse.ArgumentParser(allow_abbrev=False)
for option in ("train_datasets", "train_subsets", "eval_datasets", "eval_subsets", "cache_dir", "force_reprocess"):
    parser.add_argument(f"--{option}", type=yaml.safe_load, default=[])
options = vars(parser.parse_args(sys.argv[5:]))
datasets.config.USE_PARQUET_EXPORT = False  # that would ask another host than the Hub

found = {}
for role in ("train", "eval"):
    for repository, subsets in zip(options[f"{role}_datasets"], options[f"{role}_subsets"], strict=True):
        assert "/" in repository and not os.path.exists(repository), "Only a name on the Hub works"
        root = f"{os.environ['ROBOMETER_DATASET_PATH']}/{repository.split('/')[-1]}"
        for subset in subsets:
            for row in datasets.load_dataset(repository, name=subset, split="train"):
                with av.open(f"{root}/{row['frames']}") as clip:
                    found[row["id"]] = [role, len(list(clip.decode(video=0)))]
os.makedirs(options["cache_dir"], exist_ok=True)
with open(f"{options['cache_dir']}/found.json", "w") as file:
    json.dump(found, file)
