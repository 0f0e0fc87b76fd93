"""Tiny models and files of the kinds that users name on the command line."""

import json
import shlex

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from typer.testing import CliRunner

from secateurs._cli import app
from secateurs._data import trees
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.models import open_models
from secateurs._inputs.options import ReadOptions
from secateurs._progress import Progress

WORDS = ["[PAD]", "[UNK]", "[CLS]", "good", "bad", "film", "very", "##s", '"', ",", ";", "é"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def run(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def examples_of(spec, data, **options):
    given = ReadOptions(**options)
    models = open_models([str(spec)], given)
    return open_examples(data, models.first, models.preprocessing, given, Progress(shown=False))


def as_lists(batches):
    return [[tensor.tolist() for tensor in trees.tensors(batch)] for batch in batches]


def labels_of(batches):
    return torch.cat([labels for _, labels in batches]).tolist()


def named(classes):
    return {"id2label": dict(enumerate(classes))} if classes else {}


def text_model(folder, kind="BertForSequenceClassification", classes=("NEGATIVE", "POSITIVE")):
    core = Tokenizer(models.WordPiece({word: n for n, word in enumerate(WORDS)}))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]"
    )
    tokenizer.save_pretrained(folder)
    model = getattr(transformers, kind)
    sizes = SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 32}
    config = model.config_class(intermediate_size=128, **sizes, **named(classes))
    model(config).save_pretrained(folder)
    return f"hf:{folder}"


def vision_transformer(folder, classes=("cat", "dog")):
    sizes = SMALL | {"image_size": 8, "patch_size": 4, "intermediate_size": 32}
    config = transformers.ViTConfig(**sizes, **named(classes))
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return f"hf:{folder}"


def timm_model(folder, classes=("dog", "cat")):
    model = timm.create_model("test_resnet", num_classes=len(classes))
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "num_classes": len(classes)}
    config = {
        "architecture": "test_resnet",
        "label_names": classes,
        "pretrained_cfg": model.pretrained_cfg | settings,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return f"timm:local-dir:{folder}"


def noise(seed=0, size=(12, 10)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(*size, 3), dtype="uint8")
    )


def photos(folder, classes=("cat", "dog"), each=3):
    for number, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for seed in range(each):
            noise(number * each + seed).save(folder / name / f"{seed}.png")
    return folder


def reviews(file, count=40):
    rows = [
        f"{'very ' * (n % 4)}{['bad film,negative', 'good,positive'][n % 2]}" for n in range(count)
    ]
    file.write_text("\n".join(["text,label", *rows]))
    return file
