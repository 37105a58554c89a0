import pytest

from tests.cluster import running_cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, s3_server):
    """Each region has a head, one v5p-16 slice of two hosts and one host with two H100."""
    s3 = {"AWS_ENDPOINT_URL": s3_server, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    with running_cluster(tmp_path_factory.mktemp("cluster"), "v5p-16", "H100:2", env=s3) as cluster:
        yield cluster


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
