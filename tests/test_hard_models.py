import pytest
from battery import check_cut, check_everything, check_repair
from shared import shared_cases

CASES = shared_cases("hard_models").CASES

# The tensors and axes that each model's docstring says must be prunable.
NAMED_PARTS = {
    "csp_chunk": {"expand.0.weight": [0]},
    "channel_shuffle": {"stem.0.weight": [0], "head.weight": [1]},
    "grouped_conv": {"widen.0.weight": [0], "narrow.0.weight": [1]},
    "group_norm": {"stem.weight": [0], "conv.weight": [0, 1]},
    "self_concat": {"stem.0.weight": [0]},
    "concat_depthwise": {"first.0.weight": [0], "second.0.weight": [0]},
    "pixel_shuffle": {"expand.weight": [0]},
    "grouped_transposed_conv": {"up.weight": [0, 1]},
    "stacked_bilstm": {"lstm.weight_hh_l0": [0, 1], "lstm.weight_hh_l1_reverse": [0, 1]},
    "gru_last_state": {"gru.weight_ih_l0": [0, 1]},
    "multihead_attention": {"layer.self_attn.in_proj_weight": [0], "layer.linear1.weight": [0]},
    "fused_qkv": {"qkv.weight": [0]},
    "grouped_query_attention": {"q.weight": [0], "k.weight": [0]},
    "fused_swiglu": {"gate_up.weight": [0]},
    "layer_scale": {"gamma": [0], "shift": [1]},
    "position_embedding": {"positions": [2], "summary": [2]},
    "flatten_linear": {"features.1.0.weight": [0]},
    "hardcoded_view": {"features.0.0.weight": [0], "hidden.weight": [0]},
    "linear_to_map": {"seed.weight": [0]},
    "shared_module": {"shared.0.weight": [0, 1]},
    "weight_norm_conv": {"second.parametrizations.weight.original1": [0, 1]},
    "prelu_spatial_gate": {"stem.0.weight": [0], "body.0.weight": [0]},
    "dict_in_out": {"image.1.0.weight": [0], "context.weight": [0]},
    "frozen_backbone": {"conv.weight": [0, 1], "norm.scale": [0]},
}


@pytest.mark.parametrize("name", CASES)
def test_cut_trains_reloads_and_exports(name, tmp_path):
    result = check_everything(CASES[name], tmp_path, at_least=0.25)
    for key, axes in NAMED_PARTS[name].items():
        assert set(axes) <= result.plan.kept[key].keys()


@pytest.mark.parametrize("name", CASES)
def test_every_depth_of_cut(name):
    model, inputs = CASES[name]()
    sizes = [
        check_cut(model, inputs, remove).report.to_dict()["candidate"]["params"]
        for remove in (0.05, 0.2, 0.5, 0.75, 0.9)
    ]
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("name", CASES)
def test_repair(name, quick_timing):
    check_repair(*CASES[name](), name=name)
