"""What a user would write in place of secateurs: an export, and ONNX Runtime's own quantizer.

It takes a model as the command line names it, and a folder of photographs or a file of texts.
"""

import sys
from pathlib import Path

from onnxruntime import quantization as ort

_EXAMPLES = 64


def quantize_cnn(name: str, photos: Path) -> None:
    import timm
    import torch
    from PIL import Image

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(photos.iterdir())[:_EXAMPLES]
    images = torch.stack([transform(Image.open(each).convert("RGB")) for each in files])
    torch.onnx.export(model, (images[:2],), "float.onnx", dynamic_shapes=({0: "batch"},))
    feeds = ({"x": each[None].numpy()} for each in images)

    class Feeds(ort.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    options = {"per_channel": True, "activation_type": ort.QuantType.QUInt8}
    ort.quantize_static("float.onnx", "int8.onnx", Feeds(), **options)


def export_classifier(name: str, texts: Path) -> str:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, lines = AutoModelForSequenceClassification.from_pretrained(name), texts.read_text()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(lines.splitlines()[:2], padding=True, return_tensors="pt")
    model.config.use_cache = False
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    shapes = {key: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for key in inputs}
    torch.onnx.export(model, (), "float.onnx", kwargs=inputs, dynamic_shapes=shapes)
    return "float.onnx"


def main(spec: str, data: Path) -> None:
    hub, _, name = spec.partition(":")
    if hub == "timm":
        quantize_cnn(name, data)
    else:
        file = export_classifier(name, data) if hub == "hf" else spec
        ort.quantize_dynamic(file, "int8.onnx", ["MatMul", "Gather"], per_channel=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
