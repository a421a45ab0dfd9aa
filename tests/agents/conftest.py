from functools import cache

import pytest

from tests.support.chat import chat_job, make_chat_model


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    return cache(lambda template: make_chat_model(tmp_path_factory.mktemp(template), template))


@pytest.fixture
def job_with(model_with, tmp_path):
    return lambda changes=None, template="qwen2_5", **row: chat_job(
        model_with(template), tmp_path, changes, rows=[{"prompt": "1+1=", "label": 2} | row]
    )
