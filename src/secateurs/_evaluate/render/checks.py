"""The tables of the checks that ran on request."""

from collections.abc import Iterator

from secateurs._evaluate.render import words
from secateurs._evaluate.render.sections import SIDES, Row, Section
from secateurs._evaluate.render.words import Figures

_SHARE, _NUMBER = "accuracy", ""  # metrics whose format a figure borrows
# A title, a description, and each figure's title and format. None is the check's own metric.
_CHECKS: dict[str, tuple[str, str, dict[str, tuple[str, str | None]]]] = {
    "ood": (
        "Unfamiliar inputs",
        "How well confidence tells {ood_examples:,} unfamiliar inputs from {examples:,} familiar "
        "ones. An AUROC of 1 is perfect and 0.5 is chance. Accepted is the share of unfamiliar "
        "inputs that pass when 95% of the familiar ones do.",
        {
            "softmax_auroc": ("Softmax: AUROC", _NUMBER),
            "softmax_accepted": ("Softmax: accepted", _SHARE),
            "energy_auroc": ("Energy: AUROC", _NUMBER),
            "energy_accepted": ("Energy: accepted", _SHARE),
        },
    ),
    "laca": (
        "Activation clusters",
        "How well the clusters of each model's activations (LACA) tell {ood_examples:,} unfamiliar "
        "inputs from {examples:,} familiar ones.",
        {"auroc": ("AUROC", _NUMBER), "accepted": ("Accepted", _SHARE)},
    ),
    "noise": (
        "Noise",
        "{metric} on {examples:,} examples, with the same Gaussian noise for both models. "
        "Its standard deviation is {size:.3g}.",
        {"clean": ("Without noise", None), "noisy": ("With noise", None)},
    ),
    "universal": (
        "Universal perturbations",
        "Errors on {examples:,} examples when one pattern of at most {size:.3g} is added to them "
        "all. It was fitted on other examples. A search that fails proves nothing.",
        {
            "clean_error": ("Without a pattern", _SHARE),
            "random_error": ("A random pattern", _SHARE),
            "attacked_error": ("The worst pattern found", _SHARE),
        },
    ),
    "jacobian": (
        "Jacobians",
        "How steeply the logits follow the inputs, on {examples:,} examples. The distance to "
        "another class is the margin over its gradient; unlike the norm, "
        "it ignores the logits' scale.",
        {
            "norm": ("Mean norm", _NUMBER),
            "cosine": ("Median cosine between inputs", _NUMBER),
            "distance": ("Median distance to another class", _NUMBER),
        },
    ),
    "lipschitz": (
        "Lipschitz constant",
        "Certified bounds in the Euclidean norm, on the box that holds {examples:,} examples, "
        "after at most {seconds:g} s for each model.",
        {"lower": ("At least", _NUMBER), "upper": ("At most", _NUMBER)},
    ),
}


def check_sections(figures: Figures) -> Iterator[Section]:
    for name, found in figures.get("checks", {}).items():
        title, about, entries = _CHECKS[name]
        metric = found.get("metric_name", "")
        rows = [
            Row(
                (
                    text,
                    *(
                        words.value(metric if like is None else like, found[s].get(key))
                        for s in SIDES
                    ),
                )
            )
            for key, (text, like) in entries.items()
            if any(key in found[side] for side in SIDES)
        ]
        yield Section(
            title,
            about.format(metric=words.title(metric), **found),
            ("", "Original", "Result"),
            rows,
        )
