"""The manual's links lead somewhere, and its examples run."""

import re
import tomllib

import pytest
import yaml

from executor.overrides import override
from executor.settings import Settings
from tests.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


@pytest.mark.parametrize("page", ["README.md", "docs/steps.md", "docs/identity.md"])
def test_the_executors_examples_run(project, page):
    project.write("corpus.txt", "a bb ccc dddd")
    assert blocks(page, "python")
    for example in blocks(page, "python"):
        project.write("example.py", example)
        project.finish(project.start("example.py"))


def test_the_cluster_examples_are_valid():
    from ray.autoscaler._private.util import fillout_defaults, validate_config

    settings = override(Settings(), tomllib.loads(blocks("docs/clusters.md", "toml")[0]))
    assert settings.regions["us-central1"].accelerators == {"v5p-8": 8, "v5p-16": 2}
    validate_config(fillout_defaults(yaml.safe_load((ROOT / "docs/clusters/gcp-tpu.yaml").read_text())))
    assert yaml.safe_load((ROOT / "docs/clusters/kuberay-gpu.yaml").read_text())["kind"] == "RayCluster"
