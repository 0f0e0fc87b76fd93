import pytest
import torch
import torch.nn.functional as F
from nets import mlp, same_weights

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._papers.recipes import RECIPES
from secateurs._papers.recipes.class_smoothing import smoothed_labels
from secateurs._papers.recipes.class_weights import trust
from secateurs._papers.recipes.jacobian import squared_norm
from secateurs._papers.recipes.superclass_heads import squared_distances
from secateurs._train.objective import TrainingLogits


@pytest.fixture(scope="module")
def distill(trained):
    teacher, images, labels = trained
    student = sec.prune(teacher, images[:1], remove=0.5).model

    def run(recipes):
        options = {"steps": 30, "recipes": recipes, "progress": False}
        return sec.distill(student, teacher, (images, labels), **options)

    return run, student, run(())


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "keep_zeros"])
def test_every_recipe_changes_the_training_and_leaves_nothing_behind(name, distill, trained):
    (run, student, plain), (_, images, labels) = distill, trained
    model = run([name])
    assert not same_weights(model, plain)
    assert model.state_dict().keys() == student.state_dict().keys()
    assert F.cross_entropy(model(images), labels) < F.cross_entropy(student(images), labels)


def test_the_jacobian_penalty_lowers_the_norm():
    teacher, student, x = mlp(8, 32, 3), mlp(8, 32, 3), torch.randn(600, 8)
    plain, smooth = (
        sec.distill(student, teacher, x, steps=60, recipes=recipes, progress=False)
        for recipes in ([], ["jacobian"])
    )
    assert squared_norm(smooth, Call((x,), {})) < 0.8 * squared_norm(plain, Call((x,), {}))


def test_the_jacobian_of_a_linear_model_is_its_weight():
    model, call = mlp(5, 3), Call((torch.randn(4000, 5),), {})
    expected = model[0].weight.square().sum().item()
    assert squared_norm(model, call).item() == pytest.approx(expected, rel=0.03)


def test_the_low_churn_target_flips_above_three_eighths():
    logits = torch.tensor([[0.8, 0.2]] * 2).log()
    scores = TrainingLogits(logits, logits, torch.tensor([1, -1]))
    assert [scores.mixed_targets(share).argmax(1).tolist() for share in (0.37, 0.38)] == [
        [0, 0],
        [1, 0],
    ]
    torch.testing.assert_close(scores.mixed_targets(0.5), torch.tensor([[0.4, 0.6], [0.8, 0.2]]))


def test_trust_in_the_teacher_follows_its_margin():
    probs = torch.tensor([[0.8, 0.1, 0.1], [1 / 3] * 3, [0, 0, 1]])
    assert trust(probs, torch.arange(3)).tolist() == pytest.approx([0.7, 0, 1], abs=1e-6)


def test_smoothing_favours_near_classes():
    distances = (torch.arange(4.0)[:, None] - torch.arange(4.0)).abs()
    table = smoothed_labels(distances, 0.1, 2)
    assert table[0].tolist() == pytest.approx([0.9, 0.091425, 0.007893, 0.000682], abs=1e-6)
    torch.testing.assert_close(smoothed_labels(3 * distances + 1, 0.1, 2), table)
    logits, labels = torch.randn(4, 4), torch.arange(4)
    uniform = F.cross_entropy(logits, labels, label_smoothing=0.1 * 4 / 3)
    torch.testing.assert_close(F.cross_entropy(logits, smoothed_labels(distances, 0.1, 0)), uniform)


def test_class_distances_are_means_over_pairs():
    features, labels = torch.randn(12, 3), torch.arange(12) % 3
    expected = torch.cdist(features[labels == 0], features[labels == 2]).square().mean()
    torch.testing.assert_close(squared_distances(features, labels, 3)[0, 2], expected)


def test_a_masked_model_keeps_its_zeros_on_request():
    teacher, x = mlp(8, 32, 3), torch.randn(300, 8)
    student = sec.prune(teacher, x[:1], remove=0.8, criterion="weights").model
    for recipes, keeps in ((["keep_zeros"], True), ([], False)):
        model = sec.distill(student, teacher, x, steps=20, recipes=recipes, progress=False)
        assert not same_weights(model, student)
        assert torch.equal(model[0].weight == 0, student[0].weight == 0) == keeps
