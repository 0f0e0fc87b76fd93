"""The same timed budget several times over, each in a new search."""

from benchmarks import budgets, stock_int8
from benchmarks.rows import REPEATS
from benchmarks.tasks import TASKS, has_data


def names() -> list[str]:
    return list(REPEATS) if has_data("the repeated runs") else []


def run(name: str) -> dict:
    task, (times, count) = TASKS[name](), REPEATS[name]
    asked = times * stock_int8.measure(name, task)["speedup"]
    runs = [budgets.shrink_and_measure(name, task, {"speedup": asked}, 3) for _ in range(count)]
    return {"asked": asked, "runs": runs}
