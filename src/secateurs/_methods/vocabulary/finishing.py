"""What a cut vocabulary adds to a result: the new tokenizer, a note, and perhaps new ids."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._data.models import throwaway
from secateurs._data.spool import Spool
from secateurs._errors import option
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.plan import Plan
from secateurs._graph.surgery.token_tables import KeptVocabulary, renumber
from secateurs._methods.baseline import Baseline
from secateurs._methods.edit import Edit
from secateurs._methods.vocabulary.pieces import edited_tokenizer
from secateurs._methods.vocabulary.tables import TokenTables, find_tables, token_ids
from secateurs._runtimes.protocol import ModuleArtifact

_MOST_OF_THE_MODEL = 0.5
_RENUMBERED = (
    "The tokens are renumbered, so the model takes only the ids of the saved tokenizer. Its "
    "quality and speed were measured just before that."
)


@dataclass(frozen=True)
class Finished:
    model: nn.Module
    plan: Plan
    artifact: ModuleArtifact
    tokenizer: Any
    notes: tuple[str, ...] = ()


def with_vocabulary(
    made: Finished, baseline: Baseline, edit: Edit, held_out: Iterable[Batch]
) -> Finished:
    kept = next((each for each in edit.reductions if isinstance(each, KeptVocabulary)), None)
    if kept is None:
        return made
    tables, uniform = find_tables(baseline.analysis), baseline.analysis.uniform
    assert not isinstance(tables, str)
    notes = (_changed_texts(tables, kept, held_out), *[_RENUMBERED] * uniform)
    made = replace(made, tokenizer=edited_tokenizer(made.tokenizer, kept.ids, uniform), notes=notes)
    return _renumbered(made, baseline, tables, kept) if uniform else made


def _changed_texts(tables: TokenTables, kept: KeptVocabulary, batches: Iterable[Batch]) -> str:
    """A text is tokenized differently just if the original tokenizer gives it a dropped token."""
    is_dropped = ~np.isin(np.arange(tables.rows), kept.ids)
    texts = [is_dropped[ids.cpu()] for each in batches for ids in token_ids(tables, each.call)]
    changed, dropped = np.mean([*map(np.any, texts)]), np.hstack(texts).mean()
    return (
        f"Of the report's {len(texts):,} texts, {changed:.1%} are tokenized differently, and "
        f"{dropped:.2%} of their tokens are dropped."
    )


def _renumbered(
    made: Finished, baseline: Baseline, tables: TokenTables, kept: KeptVocabulary
) -> Finished:
    """Build the artifact again, for a model without the maps between ids and rows."""
    rows, artifact, plan = kept.rows(tables.rows), made.artifact, made.plan

    def with_new_ids(call: Call) -> Call:
        def mapped(path: trees.Path, tensor: Tensor) -> Tensor:
            return rows.to(tensor)[tensor] if path in tables.inputs else tensor

        return trees.refilled(call, [mapped(*each) for each in trees.located(call)])

    renumber(model := throwaway(artifact.model), kept, rows)
    workload = trees.mapped(with_new_ids, artifact.workload, Call)
    built = baseline.runtime.build(model, workload)
    if artifact.quantization:
        batches = Spool.of(
            replace(x, call=with_new_ids(x.call)) for x in baseline.calibration.batches
        )
        again = replace(baseline, calibration=replace(baseline.calibration, batches=batches))
        built = again.quantizer_for(built)(artifact.quantization)
    reductions = (replace(kept, renumbered=True),)
    cuts = tuple(
        replace(x, reductions=reductions) if kept in x.reductions else x for x in plan._cuts
    )
    return replace(made, model=model, plan=replace(plan, _cuts=cuts), artifact=built)


def advice_on_size(analysis: Analysis) -> str:
    """Suggest the method, as a further sentence, if token tables are most of the model."""
    if isinstance(tables := find_tables(analysis), str):
        return ""
    share = sum(x.bytes for x in tables.weights) / sum(x.bytes for x in analysis.trace.weights)
    if share < _MOST_OF_THE_MODEL:
        return ""
    return (
        f" The token table is {share:.0%} of this model, so try "
        f"{option('methods', ('auto', 'vocabulary'))}, which needs the model's tokenizer."
    )
