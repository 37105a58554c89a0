import pytest

from tests import flaky_fs


@pytest.fixture
def fleet(cluster, tmp_path):
    """Makes a project on the clusters."""
    projects = []

    def make(*args, **kwargs):
        projects.append(cluster.project(tmp_path / "project", *args, **kwargs))
        return projects[-1]

    yield make
    for project in projects:
        project.close()


@pytest.fixture(scope="module")
def flaky(tmp_path_factory):
    return flaky_fs.install(tmp_path_factory.mktemp("faults"))
