import os
from pathlib import Path

import pytest

collect_ignore = ["trainers"]  # tests/trainers/run names them, in the environments that they need
pytest.register_assert_rewrite("support")
# Some tests run a script of their own, which needs `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """No test touches the user's cache, or reaches for a real cloud."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ |= {
        "NO_GCE_CHECK": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    }
