"""A data file for a model that generates: chats, texts, running text or recordings."""

from itertools import islice
from pathlib import Path
from typing import Any

from secateurs._data.sampling import MOST_EXAMPLES_READ
from secateurs._errors import SecateursError, option_name
from secateurs._inputs.chats import as_messages, chat_columns
from secateurs._inputs.examples import texts
from secateurs._inputs.examples.columns import find_columns
from secateurs._inputs.files import open_table
from secateurs._inputs.files.table import listed
from secateurs._inputs.models import Models
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.audio import open_speech, speech_windows
from secateurs._progress import Progress

_MOST_RECORDINGS = 256
# Lines of running text are joined into pieces of several windows of this many tokens.
_AS_TEXT = Preprocessing("language_model", max_length=2048)
_UNSUITED = "subgroup_column", "query_column", "annotations", "classes", "max_length"
_FOR_IMAGES = "image_size", "mean", "std", "pixel_max"


def read_for_generation(
    path: Path, models: Models, options: ReadOptions, progress: Progress
) -> Any:
    is_speech = models.preprocessing.kind == "speech"
    for name in (*_UNSUITED, *_FOR_IMAGES, *["label_column"] * (not is_speech)):
        if getattr(options, name) is not None:
            raise SecateursError(
                f"{option_name(name)} does not apply to a model that generates. Leave it out."
            )
    if is_speech:
        recordings = open_speech(path, models.first, models.preprocessing, options, progress)
        return [*islice(speech_windows(recordings, _MOST_RECORDINGS), _MOST_RECORDINGS)]
    table = open_table(path)
    named = options.input_column or []
    if len(named) == 2:  # a prompt and its answer
        columns = find_columns(table, _AS_TEXT, [], options).inputs
    else:
        columns = chat_columns(named or table.columns)
    if columns:
        progress.say(f"Reading '{path}': chats from {listed(columns)}")
        return [as_messages(*row) for row in islice(table.rows(columns), MOST_EXAMPLES_READ)]
    columns = find_columns(table, _AS_TEXT, [], options).inputs
    progress.say(f"Reading '{path}': text from {listed(columns)}")
    rows = islice(table.rows(columns), MOST_EXAMPLES_READ)
    if models.preprocessing.kind == "text_without_labels":  # An encoder reads each row on its own.
        return [" ".join(map(str, cells)) for _, cells in rows]
    return [text for _, (text,) in texts.passages(_AS_TEXT, rows)]
