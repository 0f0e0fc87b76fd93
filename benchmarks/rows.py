"""The settings of the rows by name, in the order of their tables.

This module imports nothing, so that the tables can be rebuilt without the models. The suites
`families`, `adapted_families` and `published` take their rows from timm's and the library's own
lists instead.
"""

_LOW_RANK = {"methods": ("prune", "lowrank")}


def budget_of(options: dict) -> str:
    """Return a row's budget, which is its first option, as `name=value`."""
    return "{}={}".format(*next(iter(options.items())))


def _named(*rows: tuple[str, dict]) -> dict[str, tuple[str, dict]]:
    suffixes = {_LOW_RANK["methods"]: " lowrank", "auto": " auto"}

    def name(model: str, options: dict) -> str:
        minutes = f" minutes={options['minutes']}" if "minutes" in options else ""
        return f"{model} {budget_of(options)}{suffixes.get(options.get('methods'), '')}{minutes}"

    return {name(*row): row for row in rows}


# Each row is a model and the options of `shrink`.
BUDGETS = _named(
    ("ResNet-56", {"macs": 0.5}),
    ("ResNet-56", {"macs": 0.5} | _LOW_RANK),
    ("ResNet-56", {"macs": 0.5, "minutes": 4}),
    ("ResNet-56", {"macs": 0.33}),
    ("ResNet-56", {"macs": 0.33, "minutes": 4}),
    ("ResNet-56", {"macs": 0.2}),
    ("ResNet-56", {"speedup": 1.5}),
    ("ResNet-56", {"speedup": 1.5, "minutes": 30}),
    ("ResNet-50", {"speedup": 1.5}),
    ("ResNet-50", {"speedup": 1.5, "minutes": 30}),
    ("ResNet-50", {"speedup": 1.5} | _LOW_RANK),
    ("ResNet-50", {"speedup": 2}),
    ("ResNet-50", {"speedup": 2, "minutes": 24}),
    ("DistilBERT", {"speedup": 3}),
    ("DistilBERT", {"speedup": 3} | _LOW_RANK),
    ("DistilBERT", {"speedup": 4, "minutes": 15}),
    ("ViT-B", {"speedup": 1.25, "minutes": 24}),
    ("ViT-B/16", {"speedup": 1.5}),
    ("ViT-B/16", {"speedup": 1.5} | _LOW_RANK),
    ("GPT-2", {"params": 0.83}),
    ("GPT-2", {"params": 0.83} | _LOW_RANK),
)

TRAINING = _named(
    ("ResNet-56", {"macs": 0.5, "steps": 6000}),
    ("ResNet-56", {"macs": 0.5, "steps": 3500, "minutes": 28}),
    ("ResNet-56", {"macs": 0.33, "steps": 6000}),
    ("ResNet-56", {"macs": 0.33, "steps": 3500, "minutes": 28}),
    ("DistilBERT", {"speedup": 5, "steps": 1500, "augment": "auto"}),
    ("ResNet-18", {"macs": 0.6, "steps": 1500, "augment": "auto"}),
)

# Each row is a row of BUDGETS, and the other tool or the stock model that it is compared with.
PEERS = {
    f"{ours} {peer}": (ours, peer)
    for ours, peers in {
        "ResNet-56 macs=0.5": ["Torch-Pruning", "torch-kirigami", "FastNAS"],
        "ResNet-56 macs=0.33": ["Torch-Pruning", "FastNAS"],
        "ResNet-56 speedup=1.5": ["Torch-Pruning", "torch-kirigami", "ResNet-20"],
        "ResNet-50 speedup=1.5": ["Torch-Pruning", "torch-kirigami"],
        "ResNet-50 speedup=2": ["Torch-Pruning", "ResNet-18"],
        "DistilBERT speedup=3": ["Torch-Pruning", "torch-kirigami"],
        "ViT-B/16 speedup=1.5": ["Torch-Pruning"],
    }.items()
    for peer in peers
}


_FIRST_COMMAND = "timm:resnet18.a1_in1k"

# Each row is a model, how many times the speed of stock int8 to ask for, and further options.
STOCK = {
    "ResNet-18 no budget": ("ResNet-18", None, {"command": _FIRST_COMMAND}),
    "ResNet-18 --speedup 2": ("ResNet-18", None, {"command": f"{_FIRST_COMMAND} --speedup 2"}),
    **{
        f"{model} {times}": (model, times, {})
        for model, times in [
            ("DistilBERT", 3),
            ("BERT NER", 2),
            ("Reranker, in batches", 2.5),
            ("MiniLM", 2),
            ("e5-small, in batches", 1.5),
            ("ViT-B", 2),
            ("ResNet-50", 1.5),
            ("MobileNetV3", 1.5),
            ("EfficientNet-B0", 1.5),
            ("ConvNeXt-T", 1.5),
            ("ResNet-50, on OpenVINO", 1.3),
            ("DistilBERT, on OpenVINO", 2.5),
            ("DistilBERT, as an ONNX file", 3),
        ]
    },
}

# The same call, several times over, to see how far its result depends on luck.
REPEATS = {"ResNet-50": (2.5, 5)}  # times the speed of stock int8, and the number of runs

# Each row is a job of tests/search_trials.py, and the noise of its made-up machine.
SIMULATION = {
    f"{job} {noise}": (job, noise) for job in ("resizing", "pruning") for noise in (0.02, 0.1)
}

# Each row is a model, a runtime, and the budget of `shrink` or the name of another quantizer. A
# budget that is a pair is so many times the figure of another row.
GENERATION = {
    "135M IQ4_XS": ("SmolLM2-135M", "llama.cpp", "IQ4_XS"),
    "135M size_mb=91": ("SmolLM2-135M", "llama.cpp", {"size_mb": 91}),
    "135M from GGUF": ("SmolLM2-135M", "llama.cpp", {"size_mb": 91, "from_file": True}),
    "135M Q4_K_M": ("SmolLM2-135M", "llama.cpp", "Q4_K_M"),
    "135M size_mb=105.5": ("SmolLM2-135M", "llama.cpp", {"size_mb": 105.5}),
    "360M genai": ("SmolLM2-360M", "onnxruntime", "onnxruntime-genai"),
    "360M as small": ("SmolLM2-360M", "onnxruntime", {"size_mb": (1, "360M genai")}),
    "360M GPTQ": ("SmolLM2-360M", "vllm", "llm-compressor"),
    "360M for vLLM": ("SmolLM2-360M", "vllm", {"size_mb": (1, "360M GPTQ")}),
    "360M Q4_K_M": ("SmolLM2-360M", "llama.cpp", "Q4_K_M"),
    "360M faster": ("SmolLM2-360M", "llama.cpp", {"speedup": (1.15, "360M Q4_K_M")}),
    "1.7B Q4_K_M": ("SmolLM2-1.7B", "llama.cpp", "Q4_K_M"),
    "1.7B as small": ("SmolLM2-1.7B", "llama.cpp", {"size_mb": (1, "1.7B Q4_K_M")}),
    "1.7B IQ3_M": ("SmolLM2-1.7B", "llama.cpp", "IQ3_M"),
    "1.7B at 3 bits": ("SmolLM2-1.7B", "llama.cpp", {"size_mb": (1, "1.7B IQ3_M")}),
    "1.7B IQ2_M": ("SmolLM2-1.7B", "llama.cpp", "IQ2_M"),
    "1.7B at 2 bits": ("SmolLM2-1.7B", "llama.cpp", {"size_mb": (1, "1.7B IQ2_M")}),
    "Whisper speedup=2": ("Whisper", "onnxruntime", {"speedup": 2}),
}

# Each row is a model, and the options of `shrink` for PyTorch on the CPU.
PYTORCH = {"ResNet-50": ("ResNet-50", {})}

# Each row is a model, the batch size at which a GPU target is timed, and the options of `shrink`.
# Without a batch size, the GPU only does the work.
GPU = {
    **{
        f"{model}, batch {size}": (model, size, {})
        for model in ("ResNet-50", "ViT-B", "BERT-base")
        for size in (1, 64)
    },
    "ViT-B, batch 64, cut": (
        "ViT-B",
        64,
        {"macs": 0.52, "methods": ("prune", "resolution", "float8", "compile")},
    ),
    "ResNet-18, trained": ("ResNet-18", None, {"macs": 0.6, "steps": 1500, "methods": "prune"}),
    "Llama of 1B, rounded": ("Llama of 1B", None, {}),
}

# Each row is a model, and the options of `shrink`.
PROCESSES = {
    "ResNet-56": {"macs": 0.5, "steps": 600, "methods": "prune"},
    "SmolLM2-135M": {"size_mb": 91},
}

# Each row is a model, and the budget: a speed-up, or so many times the speed of stock int8.
LITERT = {
    "MobileNetV3": ("MobileNetV3", {"speedup": 1.8}),
    "EfficientNet-B0": ("EfficientNet-B0", {"speedup": 2.4}),
    "ResNet-18": ("ResNet-18", {"times_stock": 1.3}),
}

FRONTIER = {"ResNet-50": {"minutes": 10}}  # a model, and the options of `explore`

# Each row is a training recipe, and the figure that its paper claims to improve.
RECIPES = {
    "plain": None,
    "low_churn": "Churn",
    "class_weights": "Worst class",
    "class_smoothing": "ECE",
    "superclass_heads": "Grave errors",
    "centralization": "Accuracy",
    "jacobian": "Under noise",
    "mean_teacher": "Accuracy",
}

# Each row is a module of `benchmarks.jobs`, and the model that it loads.
JOBS = {
    "YOLOv8n": ("detector", "yolov8n.yaml"),
    "YOLO11n": ("detector", "yolo11n.yaml"),
    "MiniLM": ("embedder", "sentence-transformers/all-MiniLM-L6-v2"),
    "U-Net": ("unet", ""),
    "Whisper": ("generation", "openai/whisper-tiny"),
    "GPT-2": ("generation", "openai-community/gpt2"),
    "ResNet-18, predicted": ("device", "timm:resnet18.a1_in1k"),
}

# Each row is a model as the command line names it, or a repository and an ONNX file in it.
CALLS = {
    "ResNet-18": _FIRST_COMMAND,
    "ResNet-50": "timm:resnet50.a1_in1k",
    "DistilBERT": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "MiniLM, as an ONNX file": "Xenova/all-MiniLM-L6-v2:onnx/model.onnx",
    "MobileNetV3-Small": "timm:mobilenetv3_small_100.lamb_in1k",
    "BART-large": "hf:facebook/bart-large-mnli",
}

# The least share of its parameters that a timm family should lose.
FAMILY_GOAL = 0.2
