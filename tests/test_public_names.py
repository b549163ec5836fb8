"""What Shift-Tab shows for each public name."""

import inspect

import pytest

import robonb as rb
from robonb.core.signatures import described_arguments

WITH_EXTRAS = ("stages.droid", "stages.latents", "stages.loading", "stages.oxe", "stages.samples")
NAMES = [
    pytest.param(name, marks=[pytest.mark.extras] if module.startswith(WITH_EXTRAS) else [])
    for name, module in rb._MODULE_OF.items()
    if not name.endswith("Error") and name not in ("Dataset", "Episode", "DroidActionSpace")
]


def assert_is_documented(function):
    signature = inspect.signature(function)
    if inspect.isclass(function) and ">>> " not in function.__doc__:
        function = function.__init__
    assert set(signature.parameters) - {"self"} == set(described_arguments(function))
    assert ">>> " in function.__doc__
    assert "Annotated" not in str(signature) and " at 0x" not in str(signature)


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_gives_its_arguments_and_an_example(name):
    assert_is_documented(getattr(rb, name))
