"""Each command's arguments, as a dataclass from which Typer builds its flags and its help.

Nothing here imports torch, so that --help answers at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from secateurs._cli import options as o


@dataclass(frozen=True)
class Arguments:
    """What the arguments of all commands have in common."""

    context: Context

    def flags(self) -> dict[str, str]:
        """The command's flags, by the names of their fields."""
        options = (each for each in self.context.command.params if each.opts[0].startswith("-"))
        return {str(each.name): each.opts[0] for each in options}


@dataclass(frozen=True)
class DemoArguments(Arguments):
    """Train a small CNN on scikit-learn's digits, show its frontier, and save one result."""

    output: o.Output = Path("secateurs-demo")


@dataclass(frozen=True)
class InspectArguments(Arguments):
    """Show what can be cut, what it costs, and why the rest cannot.

    \b
    Examples:
      secateurs inspect timm:resnet50.a1_in1k
      secateurs inspect nets.py:build --input-shape 3,32,32
    """

    model: o.Model
    weights: o.Weights = None
    data: o.OneExample = None
    input_shape: o.InputShape = None
    protect: o.Protect = None
    input_column: o.InputColumn = None
    label_column: o.LabelColumn = None
    image_size: o.ImageSize = None
    pixel_max: o.PixelMax = None
    max_length: o.MaxLength = None
    tokenizer: o.Tokenizer = None
    json: o.Json = False
    quiet: o.Quiet = False


@dataclass(frozen=True)
class ShrinkArguments(Arguments):
    """Shrink a model to a budget, and save it with a report.

    It weighs quantization, fewer pixels or tokens, pruning and low rank. Without a budget, it takes
    the speed that costs next to nothing. If the run is stopped, the same command resumes it.

    \b
    Examples:
      secateurs shrink timm:resnet18.a1_in1k --data photos/ --speedup 2 -o small/
      secateurs shrink hf:my-classifier/ --data reviews.csv --max-drop 0.01 -o small/
      secateurs shrink nets.py:build --weights best.safetensors --data train.npz \\
          --eval-data test.npz --size-mb 1 --methods prune,int8 -o small/
      secateurs shrink hf:my-chat-model/ --data chats.jsonl --size-mb 230 \\
          --runtime llama.cpp -o small/
      secateurs shrink model-bf16.gguf --data chats.jsonl --size-mb 700 -o small/
    """

    model: o.Model
    output: o.Output
    data: o.DataOrNone = None
    speedup: Annotated[float | None, Option(help="Budget: this many times as fast.")] = None
    latency_ms: Annotated[float | None, Option(help="Budget: the latency of one call.")] = None
    macs: Annotated[float | None, Option(help="Budget: the fraction of multiply-adds kept.")] = None
    params: Annotated[float | None, Option(help="Budget: the fraction of parameters kept.")] = None
    size_mb: Annotated[float | None, Option(help="Budget: the deployed file's size.")] = None
    max_drop: Annotated[float | None, Option(help="Budget: the most the metric may drop.")] = None
    methods: o.Methods = "auto"
    minutes: Annotated[
        float | None, Option(help="End within this time, with the best result so far.")
    ] = None
    steps: Annotated[int, Option(min=0, help="Steps of distillation after the repair.")] = 0
    recipes: Annotated[
        str | None, Option(metavar="A,B", help="Training recipes, such as low_churn.")
    ] = None
    criterion: Annotated[
        str | None, Option(metavar="NAME", help="A published pruning criterion, such as l1.")
    ] = None
    augment: Annotated[
        str | None,
        Option(metavar="auto", help="With --steps, crop and flip images, and splice texts."),
    ] = None
    schedule: Annotated[
        str | None,
        Option(metavar="NAME", help="A schedule for pruning while training, such as halp."),
    ] = None
    metric: o.Metric = None
    subgroup_column: o.SubgroupColumn = None
    weights: o.Weights = None
    eval_data: Annotated[
        Path | None,
        Option(metavar="PATH", help="Data for the report. By default some of --data is held out."),
    ] = None
    max_examples: Annotated[int, Option(min=1, help="The most examples used for calibration.")] = (
        1024
    )
    protect: o.Protect = None
    uniform: Annotated[
        bool, Option("--uniform", help="Only cuts that a Hugging Face config can describe.")
    ] = False
    runtime: o.Runtime = "onnxruntime"
    device: o.Device = "cpu"
    batch_size: o.BatchSize = 1
    threads: o.Threads = None
    new_tokens: o.NewTokens = None
    prompt_tokens: o.PromptTokens = 128
    portable: Annotated[
        bool, Option("--portable/--no-portable", help="Keep int8 accurate on CPUs without VNNI.")
    ] = True
    profile: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Predict another machine's latency from its profile. See probe."
        ),
    ] = None
    input_column: o.InputColumn = None
    label_column: o.LabelColumn = None
    query_column: o.QueryColumn = None
    annotations: o.Annotations = None
    no_labels: o.NoLabels = False
    classes: o.Classes = None
    image_size: o.ImageSize = None
    mean: o.Mean = None
    std: o.Std = None
    pixel_max: o.PixelMax = None
    max_length: o.MaxLength = None
    tokenizer: o.Tokenizer = None
    prompt: o.Prompt = None
    show_examples: o.ShowExamples = False
    workdir: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Keep the stages to resume from here, not in OUTPUT.work."),
    ] = None
    deploy_only: Annotated[
        bool, Option("--deploy-only", help="Leave out the float weights, which only PyTorch needs.")
    ] = False
    force: Annotated[bool, Option("--force", help="Replace a result in the folder.")] = False
    work_device: o.WorkDevice = None
    seed: o.Seed = 0
    json: o.Json = False
    quiet: o.Quiet = False


_NoBudget = Annotated[float | None, Option(hidden=True)]  # taken only to explain the mistake


@dataclass(frozen=True)
class ExploreArguments(ShrinkArguments):
    """Show the trade-off between time, size and quality, and save a result at each point.

    The folder gets frontier.html, and an ordinary result folder for each point as soon as that is
    finished. If the run is stopped, the same command goes on from them.

    \b
    Examples:
      secateurs explore timm:resnet50.a1_in1k --data photos/ --minutes 10 -o frontier/
      secateurs explore hf:my-classifier/ --data reviews.csv -o frontier/
    """

    speedup: _NoBudget = None
    latency_ms: _NoBudget = None
    macs: _NoBudget = None
    params: _NoBudget = None
    size_mb: _NoBudget = None
    max_drop: _NoBudget = None
    deploy_only: Annotated[bool, Option("--deploy-only", hidden=True)] = False
    force: Annotated[bool, Option("--force", help="Replace another job's frontier.")] = False


@dataclass(frozen=True)
class AuditArguments(Arguments):
    """Compare two models on the same data, and give a verdict.

    The exit code is 0 for pass, 3 for fail and 4 for undecided.

    \b
    Examples:
      secateurs audit original.onnx small/model.onnx --data test.npz --json
      secateurs audit hf:my-classifier/ small/ --data reviews.csv -o report.html
    """

    original: Annotated[str, Argument(help="A model, an ONNX or GGUF file, or a saved folder.")]
    candidate: Annotated[str, Argument(help="The model to compare with the original.")]
    data: o.Data
    max_drop: Annotated[float, Option(help="The most that the metric may drop.")] = 0.01
    metric: o.Metric = None
    task: Annotated[
        str | None, Option(metavar="NAME", help="The task, if it is not inferred correctly.")
    ] = None
    subgroup_column: o.SubgroupColumn = None
    ood_data: Annotated[
        Path | None, Option(metavar="PATH", help="Out-of-distribution examples.")
    ] = None
    checks: Annotated[str | None, Option(metavar="A,B", help="Further checks, by name.")] = None
    show_examples: o.ShowExamples = False
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save as .html or .json.")
    ] = None
    weights: o.Weights = None
    runtime: o.Runtime = "onnxruntime"
    batch_size: o.BatchSize = 1
    threads: o.Threads = None
    new_tokens: o.NewTokens = None
    prompt_tokens: o.PromptTokens = 128
    input_column: o.InputColumn = None
    label_column: o.LabelColumn = None
    query_column: o.QueryColumn = None
    annotations: o.Annotations = None
    no_labels: o.NoLabels = False
    classes: o.Classes = None
    image_size: o.ImageSize = None
    mean: o.Mean = None
    std: o.Std = None
    pixel_max: o.PixelMax = None
    max_length: o.MaxLength = None
    tokenizer: o.Tokenizer = None
    prompt: o.Prompt = None
    work_device: o.WorkDevice = None
    seed: o.Seed = 0
    json: o.Json = False
    quiet: o.Quiet = False


@dataclass(frozen=True)
class MeasureArguments(Arguments):
    """Time models in alternation, and give each one's speed-up over the first.

    \b
    Examples:
      secateurs measure original.onnx small/model.onnx --threads 1
      secateurs measure timm:resnet18.a1_in1k small/ --batch-size 8
    """

    models: Annotated[list[str], Argument(help="Models, ONNX or GGUF files, or saved folders.")]
    weights: o.Weights = None
    data: o.OneExample = None
    input_shape: o.InputShape = None
    runtime: o.Runtime = "onnxruntime"
    device: o.Device = "cpu"
    batch_size: o.BatchSize = 1
    threads: o.Threads = None
    new_tokens: o.NewTokens = None
    prompt_tokens: o.PromptTokens = 128
    input_column: o.InputColumn = None
    label_column: o.LabelColumn = None
    image_size: o.ImageSize = None
    pixel_max: o.PixelMax = None
    max_length: o.MaxLength = None
    tokenizer: o.Tokenizer = None
    json: o.Json = False
    quiet: o.Quiet = False


@dataclass(frozen=True)
class ProbeArguments(Arguments):
    """Write a folder that profiles another machine, which needs no torch.

    Run its script there to get a file for shrink --profile, and later to check the result.

    \b
    Examples:
      secateurs probe timm:resnet18.a1_in1k --data photos/ -o probe/
    """

    model: o.Model
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="A new folder.")]
    methods: Annotated[
        str, Option(metavar="A,B", help="The methods that shrink will be given.")
    ] = "prune,int8"
    weights: o.Weights = None
    data: o.OneExample = None
    input_shape: o.InputShape = None
    batch_size: o.BatchSize = 1
    input_column: o.InputColumn = None
    label_column: o.LabelColumn = None
    image_size: o.ImageSize = None
    mean: o.Mean = None
    std: o.Std = None
    pixel_max: o.PixelMax = None
    max_length: o.MaxLength = None
    tokenizer: o.Tokenizer = None
    quiet: o.Quiet = False
