import pytest
from paths import ROOT_DIRECTORY

from foreknow.physics.language.problem import read_problem


@pytest.mark.parametrize("path", sorted(ROOT_DIRECTORY.glob("examples/*.toml")), ids=lambda path: path.name)
def test_examples_can_be_read(path):
    assert read_problem(path, is_dynamic="forecast" in path.read_text()).fields
