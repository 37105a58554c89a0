"""What the first release promised. These tests use only the manual's names and the stored formats."""

import shutil

import pytest

from tests.project import ROOT


@pytest.fixture
def lab(project):
    """A project with the scripts, model, data and stores of fixtures/format-1-posttrain."""
    shutil.copytree(ROOT / "tests/fixtures/format-1-posttrain", project.folder, dirs_exist_ok=True)
    project.env = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # The model takes longer to compile than to run.
    return project
