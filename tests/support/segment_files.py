"""Datasets with action segments."""

from robonb.stages.latents.segments import Segment
from support.helpers import editing


def with_segments(root, by_episode):
    with editing(root / "meta/episodes.jsonl") as episodes:
        for at, segments in by_episode.items():
            episodes[at]["action_config"] = [vars(Segment(*one)) for one in segments]
    return root
