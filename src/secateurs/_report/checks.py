"""The tables of the checks that ran on request."""

from collections.abc import Iterator

from secateurs._report.figures import Figures
from secateurs._report.numbers import PERCENT, PLAIN, MetricFormat, metric_format
from secateurs._report.sections import Row, Section

# A title, a description, and each figure's title and format. None is the check's own metric.
_CHECKS: dict[str, tuple[str, str, dict[str, tuple[str, MetricFormat | None]]]] = {
    "ood": (
        "Out-of-distribution inputs",
        "How well confidence tells {ood_examples:,} out-of-distribution inputs from {examples:,} "
        "usual ones. An AUROC of 1 is perfect and 0.5 is chance. Accepted is the share of the "
        "former that pass when 95% of the usual ones do.",
        {
            "softmax_auroc": ("Softmax: AUROC", PLAIN),
            "softmax_accepted": ("Softmax: accepted", PERCENT),
            "energy_auroc": ("Energy: AUROC", PLAIN),
            "energy_accepted": ("Energy: accepted", PERCENT),
        },
    ),
    "laca": (
        "Activation clusters",
        "How well the clusters of each model's activations (LACA) tell {ood_examples:,} "
        "out-of-distribution inputs from {examples:,} usual ones.",
        {"auroc": ("AUROC", PLAIN), "accepted": ("Accepted", PERCENT)},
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
        "all. It was fitted on other examples, and a worse pattern may exist.",
        {
            "clean_error": ("Without a pattern", PERCENT),
            "random_error": ("A random pattern", PERCENT),
            "attacked_error": ("The worst pattern found", PERCENT),
        },
    ),
    "jacobian": (
        "Jacobians",
        "How sensitive the logits are to the inputs, on {examples:,} examples. The distance to "
        "another class is the margin over its gradient; unlike the norm, "
        "it ignores the logits' scale.",
        {
            "norm": ("Mean norm", PLAIN),
            "cosine": ("Median cosine between inputs", PLAIN),
            "distance": ("Median distance to another class", PLAIN),
        },
    ),
    "lipschitz": (
        "Lipschitz constant",
        "Certified bounds in the Euclidean norm, on the box that holds {examples:,} examples, "
        "after at most {seconds:g} s for each model.",
        {"lower": ("At least", PLAIN), "upper": ("At most", PLAIN)},
    ),
}


def check_sections(figures: Figures) -> Iterator[Section]:
    for name, found in (figures.checks or {}).items():
        if name not in _CHECKS:  # from a later release
            continue
        title, about, entries = _CHECKS[name]
        metric, sides = metric_format(found.metric_name), (found.original, found.candidate)
        rows = [
            Row((text, *((form or metric).value(side.get(key)) for side in sides)))
            for key, (text, form) in entries.items()
            if any(key in side for side in sides)
        ]
        about = about.format(metric=metric.title, **vars(found))
        yield Section(title, about, ("", "Original", "Result"), rows)
