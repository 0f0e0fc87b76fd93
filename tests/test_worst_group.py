"""`subgroups=` in `shrink` and `explore`."""

import numpy as np
import pytest
import torch
from machines import Machine
from nets import shrink
from torch import nn

import secateurs as sec


@pytest.fixture
def job(monkeypatch):
    """The units that a cut takes first serve only a small group, whose examples lie elsewhere."""
    Machine(monkeypatch)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))
    groups = np.where(np.arange(5000) % 9 == 0, "few", "many")
    x = torch.randn(len(groups), 16)
    x[torch.from_numpy(groups == "many"), 2:] = 0
    model[2].bias.data -= model(x[groups == "few"]).mean(0).detach()
    return model, x, groups


def drops(result):
    (column,) = result.report.to_dict()["subgroups"]
    return {each["group"]: each["drop"] for each in column["groups"]}


def test_max_drop_holds_for_each_group(job):
    model, x, groups = job
    options = {"max_drop": 0.03, "eval_data": x[1000:]}
    overall = shrink(model, x[:1000], **options)
    audited = sec.audit(model, overall.model, x[1000:], subgroups=groups[1000:], progress=False)
    assert max(each["drop"] for each in audited.to_dict()["subgroups"][0]["groups"]) > 0.03
    fair = shrink(model, x[:1000], subgroups=groups[1000:], **options)
    assert max(drops(fair).values()) <= 0.03
    assert "Worst group" in str(fair.report)


def test_groups_follow_their_examples_into_the_held_out_part(job):
    model, x, groups = job
    result = shrink(model, x, params=0.3, subgroups=groups, max_examples=2000)
    overall, found = result.report.to_dict()["drop"], drops(result)
    assert found["few"] > 2 * overall > 2 * found["many"]
    with pytest.raises(sec.BudgetError, match="max_drop"):
        shrink(model, x, params=0.3, max_drop=1.5 * overall, subgroups=groups, max_examples=2000)
    with pytest.raises(sec.SecateursError, match="has 5 values and the data has 5,000"):
        shrink(model, x, params=0.2, subgroups=groups[:5])


@pytest.mark.slow
def test_the_frontier_shows_the_worst_group_and_pick_obeys_it(job):
    model, x, groups = job
    options = {
        "eval_data": x[1000:],
        "subgroups": groups[1000:],
        "target": sec.Target(runtime="torch"),
    }
    frontier = sec.explore(model, x[:300], methods=["prune"], progress=False, **options)
    assert "(group few)" in str(frontier)
    assert (
        max(drops(frontier.pick(max_drop=0.1)).values()) <= 0.1 < drops(frontier.results[-1])["few"]
    )
