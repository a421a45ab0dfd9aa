import os
import tempfile
from pathlib import Path

import pytest

from tests.containers.engine import USER, Engine


@pytest.fixture(scope="session")
def running_engine():
    with Engine() as engine:
        yield engine


@pytest.fixture
def engine(running_engine):
    yield running_engine
    running_engine.remove_containers()


@pytest.fixture
def folder(engine):
    """The launching user's. pytest's own folders are closed to that user."""
    path = Path(tempfile.mkdtemp(dir=engine.folder))
    os.chown(path, USER, USER)
    return path
