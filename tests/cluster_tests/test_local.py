import pytest

from tests.cluster_tests.conformance import Conformance


@pytest.fixture
def fleet(project):
    return lambda: project


class TestConformance(Conformance):
    pass
