"""A GPU as the target and as the worker. The weights are random, so only time is measured."""

import copy
import time
from functools import partial
from statistics import median

import timm
import torch
import transformers

import secateurs as sec
from benchmarks import budgets, judge
from benchmarks.pytorch import by_hand, from_the_readme
from benchmarks.rows import GPU

_EXAMPLES = 128


def names() -> list[str]:
    if not torch.cuda.is_available():
        print("Skipping the rows for a GPU: torch has none here.")
    return list(GPU) if torch.cuda.is_available() else []


def run(name: str, device: str = "cuda") -> dict:
    model_name, batch_size, options = GPU[name]
    model, data = _MODELS[model_name]()
    start, figures = time.perf_counter(), {}
    if batch_size:
        target = sec.Target(runtime="torch", device=device, batch_size=batch_size)
    else:
        target = sec.Target(runtime="torch") if "x" in data else sec.Target(runtime="vllm")
    result = sec.shrink(model.eval(), data, target=target, work_device=device, **options)
    seconds, report = time.perf_counter() - start, result.report.to_dict()
    if batch_size:
        inputs = {key: each[:batch_size].to(device) for key, each in data.items()}
        original = copy.deepcopy(model).to(device)
        models = original, by_hand(original), from_the_readme(result, original, inputs)
        with torch.inference_mode():
            rounds = judge.seconds_in_turns([partial(_waiting, x, inputs) for x in models])
        milliseconds = (1e3 * median(each) for each in zip(*rounds, strict=True))
        figures = dict(zip(("eager_ms", "by_hand_ms", "result_ms"), milliseconds, strict=True))
    return figures | {"chose": budgets.chosen(report["compression"]), "seconds": seconds}


def _waiting(model, inputs: dict) -> None:
    judge.logits(model(**inputs)).flatten()[0].item()


def _images(name: str, count: int = _EXAMPLES):
    return timm.create_model(name), {"x": torch.randn(count, 3, 224, 224)}


def _bert():
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    return model, {"input_ids": torch.randint(1000, 30000, (_EXAMPLES, 128))}


def _llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": torch.randint(3, config.vocab_size, (40, 512))}


_MODELS = {
    "ResNet-18": partial(_images, "resnet18", 1280),
    "ResNet-50": partial(_images, "resnet50"),
    "ViT-B": partial(_images, "vit_base_patch16_224"),
    "BERT-base": _bert,
    "Llama of 1B": _llama,
}
