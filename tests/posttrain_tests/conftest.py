import pytest

from tests.posttrain_tests.tiny import tiny_config


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    return tiny_config(tmp_path_factory.mktemp("tiny"))
