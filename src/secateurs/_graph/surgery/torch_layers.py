"""Updating the size attributes of torch's own layers after a cut."""

from torch import nn

from secateurs._graph.surgery.attention import update_attention_sizes

_GATES = {"LSTM": 4, "GRU": 3}


def update_sizes(module: nn.Module, first_axis_kept: list[int] | None) -> None:
    """Set a layer's sizes from its tensors. `first_axis_kept` is what its weight has kept."""
    weight = getattr(module, "weight", None)
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Bilinear):
        module.out_features, module.in1_features, module.in2_features = module.weight.shape
    elif isinstance(module, nn.modules.conv._ConvNd):
        _update_convolution_sizes(module, first_axis_kept)
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif isinstance(module, nn.modules.batchnorm._NormBase):
        module.num_features = len(module.running_mean if weight is None else weight)  # type: ignore[arg-type]
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm) and weight is not None:
        module.normalized_shape = tuple(weight.shape)
    elif isinstance(module, nn.GroupNorm) and weight is not None:
        if module.num_groups == module.num_channels:
            module.num_groups = len(weight)
        module.num_channels = len(weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.RNNBase):
        rows, module.input_size = module.get_parameter("weight_ih_l0").shape
        module.hidden_size = rows // _GATES.get(module.mode, 1)
        module.proj_size = module.proj_size and module.get_parameter("weight_hr_l0").shape[0]
        module.flatten_parameters()
    elif isinstance(module, nn.RNNCellBase):
        module.input_size, module.hidden_size = module.weight_ih.shape[1], module.weight_hh.shape[1]
    elif isinstance(module, nn.MultiheadAttention):
        update_attention_sizes(module)


def update_composite_sizes(module: nn.Module) -> None:
    """Update the sizes that a module of torch repeats from the layers inside it."""
    if isinstance(module, nn.AdaptiveLogSoftmaxWithLoss):
        module.in_features = module.head.in_features
    elif isinstance(module, nn.Transformer):
        attentions = (each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
        module.nhead = next((each.num_heads for each in attentions), module.nhead)


def _update_convolution_sizes(conv: nn.modules.conv._ConvNd, kept: list[int] | None) -> None:
    if kept is not None:
        per_group = (conv.in_channels if conv.transposed else conv.out_channels) // conv.groups
        conv.groups = len({index // per_group for index in kept})
    sizes = conv.weight.shape[0], conv.weight.shape[1] * conv.groups
    conv.in_channels, conv.out_channels = sizes if conv.transposed else sizes[::-1]
