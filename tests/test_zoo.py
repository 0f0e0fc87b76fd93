import pytest
from battery import check_cut, check_everything
from shared import shared_cases

ZOO = shared_cases("zoo").ZOO


@pytest.mark.parametrize("name", ZOO)
def test_cut_trains_reloads_and_exports(name, tmp_path):
    check_everything(ZOO[name], tmp_path, at_least=0.2, training=name != "tv_ssdlite")


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("remove", [0.05, 0.9])
def test_slight_and_deep_cuts(name, remove):
    check_cut(*ZOO[name](), remove)
