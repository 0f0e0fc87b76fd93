import pytest
from battery import check_cut, check_everything
from shared import shared_cases

ZOO = shared_cases("zoo").ZOO

pytestmark = pytest.mark.filterwarnings("ignore:The model's config cannot describe")


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cut_trains_reloads_and_exports(name, exports, tmp_path):
    # In training mode the detector takes targets, and returns losses.
    check_everything(ZOO[name], tmp_path, 0.2, training=name != "tv_ssdlite", exports=exports)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("remove", [0.05, 0.6, 0.9])
def test_every_depth_of_cut(name, remove):
    check_cut(*ZOO[name](), remove)
