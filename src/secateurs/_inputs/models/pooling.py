"""The pooling of a sentence-transformers model that the command line loads as a plain encoder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from secateurs._extras import optional
from secateurs._runtimes.saving import Pooling
from secateurs._store.libraries import CONFIG, MODULES, read_pooling


def saved_pooling(spec: str) -> Pooling | None:
    if not spec.startswith("hf:"):
        return None

    def read(file: str) -> Any:
        return json.loads(
            Path(optional("transformers.utils").cached_file(spec[3:], file)).read_bytes()
        )

    with suppress(OSError, LookupError, TypeError, ValueError):  # Most models have no such files.
        modules = read(MODULES)
        kinds, longest = [each["type"].rpartition(".")[2] for each in modules], None
        with suppress(OSError, TypeError):
            longest = read("sentence_bert_config.json").get("max_seq_length")
        return read_pooling(kinds, read(f"{modules[1]['path']}/{CONFIG}"), longest)
    return None
