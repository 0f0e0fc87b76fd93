"""The options that several commands share. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(
        help="timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, file.py:callable, or an .onnx or "
        ".gguf file."
    ),
]
Output = Annotated[
    Path, Option("--output", "-o", metavar="FOLDER", help="The folder to save the result in.")
]
Weights = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="Safetensors, a checkpoint or a save_pretrained folder, for the first model.",
    ),
]
Data = Annotated[
    Path, Option(metavar="PATH", help="Images in a folder, or a table, text or NumPy file.")
]
DataOrNone = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="Images in a folder, or a table, text or NumPy file. A generator can write its own.",
    ),
]
OneExample = Annotated[Path | None, Option(metavar="PATH", help="Data to take an example from.")]
InputShape = Annotated[
    str | None, Option(metavar="3,224,224", help="Without data, the shape of one example.")
]
InputColumn = Annotated[
    list[str] | None,
    Option(
        "--input-column",
        "--text-column",
        "--image-column",
        metavar="NAME",
        help="A column or array that the model reads. Repeat it for several.",
    ),
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column or array of labels.")]
QueryColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column with each pair's query, for ranking.")
]
Annotations = Annotated[
    Path | None, Option(metavar="FILE", help="A COCO file with the boxes of the images.")
]
NoLabels = Annotated[bool, Option("--no-labels", help="Ignore labels and class folders.")]
Classes = Annotated[
    str | None,
    Option(metavar="A,B", help="Class names in the order of the outputs, or a file of them."),
]
ImageSize = Annotated[
    str | None, Option(metavar="H[,W]", help="Resize and crop images to this size.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtract this from pixels that run from 0 to 1.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Then divide them by this.")]
PixelMax = Annotated[
    float | None, Option(help="The value of white in float, 16-bit or 32-bit images.")
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="NAME", help="A Hugging Face tokenizer, for an ONNX file that reads text."),
]
Prompt = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="A prefix for an embedder's texts, in place of its own prompts. Give it twice for "
        "queries and then documents.",
    ),
]
SubgroupColumn = Annotated[
    str | None, Option(metavar="NAME", help="Report on each value of this column.")
]
MaxLength = Annotated[int | None, Option(min=2, help="Truncate texts to this many tokens.")]

Runtime = Annotated[
    str,
    Option(metavar="NAME", help="One of onnxruntime, openvino, litert, torch, llama.cpp or vllm."),
]
Device = Annotated[str, Option(metavar="NAME", help="Time on cpu, or on a GPU such as cuda:0.")]
WorkDevice = Annotated[
    str | None,
    Option(metavar="NAME", help="Do the work on cpu or cuda:0. By default on a GPU, if any."),
]
BatchSize = Annotated[int, Option(min=1, help="Examples in one timed call.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads for one timed call.")]
NewTokens = Annotated[
    int | None,
    Option(min=1, help="Generate with a KV cache, and time so many tokens. With llama.cpp, 64."),
]
PromptTokens = Annotated[int, Option(min=1, help="The length of the prompt for those tokens.")]

Methods = Annotated[
    str,
    Option(
        metavar="auto|A,B",
        help="auto takes every method that suits the model, the budget and the target. "
        "Or name any of prune, lowrank, int8, int4, float16, bfloat16, float8, compile, "
        "resolution, tokens and vocabulary. auto leaves out the last, but can stand beside it.",
    ),
]
Metric = Annotated[
    str | None, Option(metavar="NAME", help="A metric's name, or file.py:function(model, data).")
]
Protect = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Do not cut these modules. Can be repeated.")
]
ShowExamples = Annotated[
    bool,
    Option(
        "--show-examples",
        help="Put the most harmed examples, or prompts and answers, in the report.",
    ),
]
Seed = Annotated[int, Option(min=0, help="The seed of all random choices.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
