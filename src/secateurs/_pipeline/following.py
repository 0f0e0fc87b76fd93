"""What `shrink` does in every process but the first."""

from secateurs._audit.report import Report
from secateurs._pipeline.crew import Finished, cut_like
from secateurs._pipeline.gathering import Gathering, gather
from secateurs._pipeline.job import Examples
from secateurs._progress import Progress
from secateurs._store.result import Result
from secateurs._structure.analysis import Analysis
from secateurs._train.keeper import restore
from secateurs._train.lesson import Course
from secateurs._train.session import Stretch, teach
from secateurs._train.team import Team


def follow(
    team: Team, analysis: Analysis, examples: Examples, course: Course | None
) -> tuple[Result, dict[str, float]]:
    model, silence = analysis.model, Progress(shown=False)
    while True:
        match order := team.told():
            case Gathering():
                gather(order, team, analysis, examples, silence)
            case Stretch() if course:
                teach(cut_like(model, order.plan), model, course, order, silence, None)
            case Finished():
                restore(small := cut_like(model, order.plan), order.weights)
                result = Result(small, order.plan, Report(order.figures), analysis.example, None)
                result._is_saved_elsewhere = True
                return result, order.misses
            case _:
                raise order
