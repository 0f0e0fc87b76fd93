"""What `shrink` does in every process but the first."""

from secateurs._evaluate.report import Report
from secateurs._graph.analysis import Analysis
from secateurs._pipeline.crew import Finished, cut_like
from secateurs._pipeline.gathering import Gathering, gather
from secateurs._pipeline.job import Examples
from secateurs._progress import Progress
from secateurs._store.result import Result
from secateurs._train.best_checkpoint import restore
from secateurs._train.phase import Phase, train_phase
from secateurs._train.process_group import ProcessGroup
from secateurs._train.state import TrainConfig


def follow(
    processes: ProcessGroup, analysis: Analysis, examples: Examples, config: TrainConfig | None
) -> tuple[Result, dict[str, float]]:
    model, silence = analysis.model, Progress(shown=False)
    while True:
        match order := processes.broadcast():
            case Gathering():
                gather(order, processes, analysis, examples, silence)
            case Phase() if config:
                train_phase(cut_like(model, order.plan), model, config, order, silence, None)
            case Finished():
                restore(small := cut_like(model, order.plan), order.weights)
                result = Result(small, order.plan, Report(order.figures), analysis.example, None)
                result._is_saved_elsewhere = True
                return result, order.misses
            case _:
                raise order
