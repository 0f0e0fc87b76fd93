"""Inputs for the decoder of a speech model, where the data holds only the audio."""

from typing import Any

from torch import Tensor

from secateurs._audit.task_metrics.generation import DECODER_IDS
from secateurs._data.batches import Reader, Unpack
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise


def own_transcripts(model: Any, inputs: dict[str, Tensor], **options: Any) -> Tensor:
    """Generate the model's transcripts with their prompts, which its decoder sees in use."""
    options |= {"use_cache": True, "do_sample": False, "num_beams": 1}
    try:
        return model.generate(**inputs, **options, return_dict_in_generate=True).sequences[:, :-1]
    except Exception as error:
        raise SecateursError(
            f"The data has no '{DECODER_IDS}', and the original could not generate them "
            f"({summarise(error)}). Give them in each batch, beside the audio."
        ) from error


def adding_decoder_inputs(read: Reader) -> Unpack | None:
    """Return an `unpack` that adds what a Hugging Face encoder-decoder's batches lack."""
    model: Any = read.model
    config = getattr(model, "config", None)
    generates = hasattr(model, "generate") and getattr(config, "is_encoder_decoder", False)
    if read.forward is not None or not generates:
        return read.unpack
    model = throwaway(model)

    def unpack(raw: Any) -> tuple[Any, Any]:
        batch = read(raw)
        inputs = dict(zip([model.main_input_name, "attention_mask"], batch.call.args, strict=False))
        inputs |= batch.call.kwargs
        if DECODER_IDS not in inputs:
            inputs[DECODER_IDS] = own_transcripts(model, inputs)
        return inputs, batch.labels

    return unpack
