import pytest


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
