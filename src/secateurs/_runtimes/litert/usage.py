"""The README's lines that run a .tflite file, in Python and in Kotlin."""

import re
from pathlib import Path

import numpy as np

from secateurs._runtimes.litert.session import FILE_NAME, Details, LiteRtSession
from secateurs._runtimes.saving import FixedInputs, Saved, Usage

_PYTHON = """from ai_edge_litert.interpreter import Interpreter

run = Interpreter(f"{{folder}}/{file}").get_signature_runner()
outputs = [*map(run(**inputs).get, {outputs})]"""
_KOTLIN = """import com.google.ai.edge.litert.Accelerator
import com.google.ai.edge.litert.CompiledModel

val options = CompiledModel.Options(Accelerator.CPU)
val model = CompiledModel.create(context.assets, "{file}", options)
val inputs = model.createInputBuffers()
val outputs = model.createOutputBuffers()
{writes}
model.run(inputs, outputs)
{reads}"""
_IN_AN_APP = (
    f"On Android, put `{FILE_NAME}` in the app's assets, and depend on "
    "`com.google.ai.edge.litert:litert`. Each input and output is a flat array, in the order of "
    "its shape."
)
_PREPROCESSING = " `preprocessing.json` says how to make the inputs, and holds any class names."
_KOTLIN_TYPES = {"f": "Float", "i": "Int", "b": "Boolean"}


def described(file: Path) -> Saved:
    session = LiteRtSession(file, 1)
    inputs, outputs, layout = session.file_inputs, session.file_outputs, session.layout
    listed = ", ".join(f"`{_as_text(name)}` ({_form(x)})" for name, x in inputs.items())
    words = f"With NumPy arrays by name as `inputs`, which are {listed}"
    words += ". Images have their channels last, in the outputs too" * bool(layout.channels_last)
    code = _PYTHON.format(file=FILE_NAME, outputs=[*outputs])
    example = {"inputs": {name: np.zeros(x["shape"], x["dtype"]) for name, x in inputs.items()}}
    kotlin = _KOTLIN.format(
        file=FILE_NAME,
        writes=_lines("inputs[{n}].write{kind}(input{n})", inputs),
        reads=_lines("val output{n} = outputs[{n}].read{kind}()", outputs),
    )
    in_an_app = _IN_AN_APP + _PREPROCESSING * file.with_name("preprocessing.json").exists()
    usage = [
        Usage(f"{words}:", code, ("ai-edge-litert",), [example]),
        Usage(in_an_app, kotlin, language="kotlin"),
    ]
    shape = next(iter(inputs.values()))["shape"].tolist()
    length = next((int(inputs[name]["shape"][1]) for name in layout.padding), None)
    fixed = FixedInputs(shape[0] if shape else 1, length, bool(layout.channels_last))
    return Saved(file.stat().st_size, usage, inputs=[*inputs], outputs=[*outputs], fixed=fixed)


def _lines(line: str, tensors: dict[str, Details]) -> str:
    return "\n".join(
        line.format(n=n, kind=_KOTLIN_TYPES.get(np.dtype(x["dtype"]).kind, "Int8"))
        + f"  // {_as_text(name)}: {_form(x)}"
        for n, (name, x) in enumerate(tensors.items())
    )


def _form(tensor: Details) -> str:
    return f"{np.dtype(tensor['dtype'])}, {tensor['shape'].tolist()}"


def _as_text(name: str) -> str:
    return re.sub(r"[`\s]+", " ", name)
