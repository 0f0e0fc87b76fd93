"""The time of each Python call, in a new process. It takes the arguments of `one_liner.py`."""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path

_AUDITED, _BATCH = 256, 32
SECONDS = {}


@contextmanager
def timing(name: str):
    start = time.perf_counter()
    yield
    SECONDS[name] = time.perf_counter() - start


def photographs(name: str, folder: Path) -> tuple:
    import timm
    import torch
    from PIL import Image

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack(
        [transform(Image.open(x).convert("RGB")) for x in sorted(folder.iterdir())]
    )
    return model, images.split(_BATCH), images[:1]


def sentences(model, repository: str, file: Path) -> tuple:
    from transformers import AutoTokenizer

    tokenizer, lines = AutoTokenizer.from_pretrained(repository), file.read_text().splitlines()
    options = {"padding": True, "return_tensors": "pt"}
    parts = (lines[start : start + _BATCH] for start in range(0, len(lines), _BATCH))
    return (
        model,
        [dict(tokenizer(x, **options)) for x in parts],
        dict(tokenizer(lines[:1], **options)),
    )


def main(spec: str, data: Path, repository: str = "") -> None:
    with timing("import"):
        import secateurs as sec
    hub, _, name = spec.partition(":")
    if hub == "timm":
        model, batches, one = photographs(name, data)
    elif hub == "hf":
        from transformers import AutoModelForSequenceClassification as Classifier

        model, batches, one = sentences(Classifier.from_pretrained(name).eval(), name, data)
        model.config.use_cache = False
    else:
        model, batches, one = sentences(spec, repository, data)
    with timing("inspect"):
        sec.inspect(model, one)
    with timing("shrink"):
        result = sec.shrink(model, list(batches), progress=False)
    with timing("save"):
        result.save("saved")
    with timing("load"):
        sec.load("saved", model)
    with timing("audit"):
        sec.audit(model, "saved/model.onnx", list(batches[: _AUDITED // _BATCH]))
    with timing("measure"):
        sec.measure([model, "saved/model.onnx"], one)
    print(json.dumps(SECONDS))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
