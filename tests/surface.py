"""The public interface as plain data, so that a test can compare it with a released one."""

import dataclasses
import inspect

import typer

import secateurs as sec
from secateurs._cli import app
from secateurs._cli.console import Exit

# Users get these from the library. Their constructors take private objects.
NOT_CONSTRUCTED = ("Plan", "Result", "Structure")


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*vars(kind), *(each.name for each in fields), *(base.__name__ for base in kind.mro())}
    return sorted(name for name in names if not name.startswith("_"))


def python_surface():
    signatures, classes = {}, {}
    for name in sec.__all__:
        public = getattr(sec, name)
        if inspect.isfunction(public):
            signatures[name] = parameters(public)
            continue
        classes[name] = members(public)
        for method, function in inspect.getmembers(public, inspect.isfunction):
            is_constructor = method == "__init__" and name not in NOT_CONSTRUCTED
            if is_constructor or not method.startswith("_"):
                signatures[f"{name}.{method}"] = parameters(function)
    return {"signatures": signatures, "classes": classes}


def command_line_surface():
    commands = {
        name: {
            flag: {"required": each.required, "default": str(each.default), "many": each.multiple}
            for each in command.params
            for flag in each.opts
        }
        for name, command in typer.main.get_command(app).commands.items()
    }
    return {"commands": commands, "exit_codes": {each.name: each.value for each in Exit}}


def key_paths(figures, prefix=""):
    """The path of every key in a report, such as `classes.drop`."""
    if isinstance(figures, list):
        return {path for each in figures for path in key_paths(each, prefix)}
    if not isinstance(figures, dict):
        return set()
    inner = (key_paths(entry, f"{prefix}{key}.") for key, entry in figures.items())
    return {f"{prefix}{key}" for key in figures}.union(*inner)
