from functools import cache

import pytest

from rig.formats import FORMATS


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`path, reference = made(name)`, for a name in FORMATS. Copy it before you change it."""
    return cache(lambda name: FORMATS[name](tmp_path_factory.mktemp("format")))
