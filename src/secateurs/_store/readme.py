"""A result's README.md, with the lines that run it."""

from pathlib import Path

import onnx

from secateurs._runtimes.onnxruntime.cached.graphs import ENCODER
from secateurs._runtimes.onnxruntime.cached.session import GENAI_CONFIG
from secateurs._runtimes.openvino.session import FILE_NAME as OPENVINO
from secateurs._store.folder import GGUF, ONNX
from secateurs._store.libraries import MODULES

README = "README.md"

_ONNX_RUNTIME = """import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
outputs = session.run(None, inputs)"""
_OPENVINO = """import openvino

compiled = openvino.Core().compile_model("openvino_model.xml", "CPU")
outputs = compiled(inputs).to_tuple()"""
_GENAI = """import onnxruntime_genai as genai

model = genai.Model(".")
options = genai.GeneratorParams(model)
options.set_search_options(max_length=len(prompt_ids) + 32)
generator = genai.Generator(model, options)
generator.append_tokens(prompt_ids)
while not generator.is_done():
    generator.generate_next_token()
outputs = generator.get_sequence(0)"""
_LLAMA_CPP = """from llama_cpp import Llama

outputs = Llama("model.gguf", verbose=False)(prompt, max_tokens=32)"""
_SENTENCES = """from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer(".", backend="onnx").encode(texts)"""
_TORCH = """import secateurs

model = secateurs.load(".", original)"""


def write_readme(folder: Path) -> None:
    def has(name: str) -> bool:
        return (folder / name).is_file()

    sections = []
    if has(GGUF):
        sections.append(("Run `llama-cli -m model.gguf`, or with a text as `prompt`:", _LLAMA_CPP))
    elif has(GENAI_CONFIG):
        sections.append(("With a list of token ids as `prompt_ids`:", _GENAI))
    elif has(OPENVINO):
        sections.append(("With NumPy arrays by name as `inputs`:", _OPENVINO))
    elif has(ONNX) and not has(ENCODER):
        sections.append(
            (
                f"With NumPy arrays by name as `inputs`, which are {_inputs(folder / ONNX)}:",
                _ONNX_RUNTIME,
            )
        )
        sections += [("With a list of `texts`:", _SENTENCES)] * has(MODULES)
    sections.append(
        ("For PyTorch, in float, with the model that was shrunk as `original`:", _TORCH)
    )
    parts = [
        "# A model shrunk by secateurs",
        "`report.html` says what it saves and what it loses. Run these lines in this folder.",
    ]
    parts += [
        "`encoder.onnx` gives the `cross` inputs of `model.onnx`, which returns the next token's "
        "logits and its cache."
    ] * has(ENCODER)
    parts += [f"{words}\n\n```python\n{code}\n```" for words, code in sections]
    (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _inputs(file: Path) -> str:
    def described(value: onnx.ValueInfoProto) -> str:
        kind = value.type.tensor_type
        shape = ", ".join(str(each.dim_value or "any") for each in kind.shape.dim)
        name = " ".join(value.name.replace("`", " ").split())  # It must stay text in Markdown.
        return f"`{name}` ({onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)}, [{shape}])"

    return ", ".join(map(described, onnx.load(file, load_external_data=False).graph.input))
