"""The files of a Hugging Face model that pass into a result as they are."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from secateurs._data.isolation import silenced
from secateurs._extras import optional
from secateurs._runtimes.registry import file_names
from secateurs._store import folder
from secateurs._store.libraries import CONFIG, MODULES
from secateurs._store.readme import README

# Settings, vocabularies, templates and licences. A folder from training also holds weights,
# pickles and predictions, which must not be published with the result.
_SETTINGS = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*.md"),
    *("*.yaml", "*.py", "LICEN[CS]E*", "NOTICE*"),
)
_OUTDATED = ("*.index.json", "*_results.json", "*predictions*", "trainer_state.json", ".*")
_TEMPLATES, _MODEL_CARD = "additional_chat_templates", "MODEL_CARD.md"


def read_json(name: str, file: str) -> Any:
    """Read a file of a model on the Hub or in a folder. Return None if there is none."""
    try:
        found = optional("transformers.utils").cached_file(name, file)
    except OSError:
        return None
    return found and json.loads(Path(found).read_bytes())


def source_files(spec: str, data: Iterable[Path | None]) -> dict[str, Path]:
    """Return the files by their paths in a result. The user's `data` is never among them."""
    prefix, _, name = spec.partition(":")
    if prefix != "hf" or read_json(name, CONFIG) is None:
        return {}
    modules = [each["path"] for each in read_json(name, MODULES) or () if each["path"]]
    subfolders = [f"{each}/*" for each in (_TEMPLATES, *modules)]
    if not Path(name).is_dir():
        download = optional("huggingface_hub").snapshot_download
        # Offline, the cache has all that the user's libraries have read.
        with suppress(OSError), silenced():
            download(name, allow_patterns=[*_SETTINGS], ignore_patterns="*/*")
            download(name, allow_patterns=subfolders)
    root = Path(optional("transformers.utils").cached_file(name, CONFIG)).parent
    ours = {folder.PLAN, folder.REPORT, folder.PREPROCESSING, *sum(file_names(), ())}
    left_out = *_OUTDATED, *ours, *[README] * folder.is_result(root)
    found = [
        *(x for pattern in _SETTINGS for x in root.glob(pattern) if not _matches(x, left_out)),
        *(x for x in root.glob("*/*") if _matches(x.relative_to(root), subfolders)),
    ]
    private = {each.resolve() for each in data if each}
    return {
        _MODEL_CARD if each == root / README else each.relative_to(root).as_posix(): each
        for each in found
        if each.is_file() and each.resolve() not in private
    }


def _matches(file: Path, patterns: Iterable[str]) -> bool:
    return any(file.match(each) for each in patterns)


def copy_source_files(files: Mapping[str, Path], tokenizer: Any, result: Path) -> None:
    """They replace what transformers has saved, which holds only the settings that it knows."""
    pad_token = getattr(tokenizer, "pad_token", None)
    got_a_pad_token = pad_token and str(tokenizer.init_kwargs.get("pad_token")) != pad_token
    for name, file in files.items():
        if not (got_a_pad_token and name in ("tokenizer_config.json", "special_tokens_map.json")):
            (result / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, result / name)
