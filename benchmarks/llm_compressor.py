"""llm-compressor's GPTQ in W4A16. It pins an older transformers, so it has its own environment.

Usage: python llm_compressor.py MODEL IDS.json FOLDER
"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM

hub, data, folder = sys.argv[1:]
model, ids = AutoModelForCausalLM.from_pretrained(hub), json.loads(Path(data).read_text())
# Its preset has groups of 128, which must divide the width.
group = 64 if model.config.hidden_size % 128 else 128
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
scheme = {"targets": ["Linear"], "weights": weights | {"group_size": group}}
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(x) for x in ids]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    num_calibration_samples=len(ids),
)
model.save_pretrained(folder, save_compressed=True)
