"""Tiny GGUF files with random weights, of architectures that secateurs itself never writes."""

import gguf
import language_models as lm
import numpy as np

from secateurs._runtimes.llamacpp.vocabulary import add_vocabulary, find_splitting

EXPERTS = 6
ARCHITECTURES = "gemma2", "phi3", "granite", "qwen3moe", "olmoe", "mamba"


def _block(name, width):
    """Return the shapes of one block's tensors."""
    square, wide, narrow = (width, width), (2 * width, width), (width, 2 * width)
    if name == "mamba":
        shapes = {"attn_norm": (width,), "ssm_in": (4 * width, width), "ssm_out": narrow}
        shapes |= {
            "ssm_conv1d": (2 * width, 4),
            "ssm_x": (64, 2 * width),
            "ssm_dt": (2 * width, 32),
        }
        others = dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (2 * width,))
        return {f"{k}.weight": x for k, x in shapes.items()} | others | {"ssm_a": (2 * width, 16)}
    shapes = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": square}
    if name == "phi3":
        shapes |= {"attn_qkv": (3 * width, width), "ffn_up": (4 * width, width), "ffn_down": narrow}
    else:
        shapes |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), square)
        layers = {"ffn_gate": wide, "ffn_up": wide, "ffn_down": narrow}
        if name.endswith("moe"):
            layers = {f"{key}_exps": (EXPERTS, *shape) for key, shape in layers.items()}
            layers["ffn_gate_inp"] = EXPERTS, width
            normed = (width if name == "olmoe" else width // 4,)
            layers |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), normed)
        shapes |= layers
    if name == "gemma2":
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
    return {f"{key}.weight": shape for key, shape in shapes.items()}


def write_gguf(file, name, width=64, kind="BF16", blocks=2, **writing):
    writer, tokenizer = gguf.GGUFWriter(file, name, **writing), lm.byte_level_tokenizer()
    heads = 0 if name == "mamba" else 4
    settings = {"context_length": 128, "embedding_length": width, "block_count": blocks}
    settings |= {"feed_forward_length": 2 * width, "attention.head_count": heads}
    if name == "mamba":
        sizes = {"conv_kernel": 4, "inner_size": 2 * width, "state_size": 16, "time_step_rank": 32}
        settings |= {f"ssm.{key}": value for key, value in sizes.items()}
    if name.endswith("moe"):
        settings |= {"expert_count": EXPERTS, "expert_used_count": 2}
        settings["expert_feed_forward_length"] = 2 * width
    for key, value in settings.items():
        writer.add_uint32(f"{name}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_logit_scale(1.0)
    writer.add_array("a.field.of.the.future", ["kept", "as it is"])
    writer.add_float32("general.sampling.temp", 0.25)
    add_vocabulary(writer, tokenizer, find_splitting(tokenizer, lm.ROWS), lm.ROWS)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(lm.TEMPLATE)

    shapes = {"token_embd.weight": (lm.ROWS, width), "output_norm.weight": (width,)}
    shapes |= {"output.weight": (lm.ROWS, width)} if name in ("phi3", "olmoe") else {}
    shapes |= {f"blk.{n}.{k}": x for n in range(blocks) for k, x in _block(name, width).items()}
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    for key, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        if "norm" in key or key.endswith("ssm_a"):
            values = (1 + values) * (1 if "norm" in key else -1)
        if len(shape) > 1 and shape[-1] >= 32 and "gate_inp" not in key:
            writer.add_tensor(key, gguf.quants.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def tensors_of(file):
    return {each.name: each for each in gguf.GGUFReader(file).tensors}
