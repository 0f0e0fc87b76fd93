import pytest
from battery import check_cut, check_everything, check_repair
from shapes import SHAPES


@pytest.mark.parametrize("name", SHAPES)
def test_cut_trains_reloads_and_exports(name, tmp_path):
    check_everything(SHAPES[name], tmp_path, at_least=0.25)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("remove", [0.05, 0.6, 0.9])
def test_every_depth_of_cut(name, remove):
    check_cut(*SHAPES[name](), remove)


@pytest.mark.parametrize("name", SHAPES)
def test_repair(name, quick_timing):
    # Untrained, they have many dead units, which go for nothing.
    check_repair(*SHAPES[name](), params=0.35, name=name)
