"""What a write shows as the last line of a cell."""

import pytest
from IPython.core.formatters import DisplayFormatter

import robonb as rb
from robonb.demo.numbered import numbered_dataset


@pytest.mark.parametrize(("dry_run", "verb"), [(False, "Wrote"), (True, "Would write")])
def test_a_notebook_shows_in_words_what_was_written_and_where(tmp_path, dry_run, verb):
    root = numbered_dataset(tmp_path / "in", info={"total_frames": 5})
    result = rb.write_dataset(root, tmp_path / "out", format="v3.0", dry_run=dry_run)
    shown, _ = DisplayFormatter().format(result)
    headline, *notes = shown["text/plain"].splitlines()
    assert headline == f"{verb} 3 episodes (48 frames) as LeRobot v3.0 to {tmp_path / 'out'}"
    assert notes[0].startswith("- ") and "total_frames" in notes[0]
