"""The report as JSON, as text and as a page in a browser."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from audited import logits_for, nudged, report_of
from nets import Net, mlp
from torch import nn

import secateurs as sec
from secateurs._audit.costs.layers import layer_figures
from secateurs._data.calls import Call
from secateurs._report.figures import Figures, FrontierPoint, ModelFigures, TaskMetric, merged
from secateurs._report.figures_json import from_json, to_json
from secateurs._report.report import without_measurements

RELEASED = Path(__file__).parent / "released/0.1.0/reports"
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J{{7*7}}"


@pytest.fixture(scope="module")
def large():
    """1,000 classes and 300 layers, with every optional part."""
    torch.manual_seed(0)
    labels = torch.cat([torch.arange(1000), torch.zeros(40, dtype=torch.long)])
    figures = report_of(
        logits_for(labels, 1000),
        logits_for(labels.clamp(min=1), 1000),
        labels,
        class_names=[HOSTILE, *(f"{'long' * 12}{number}" for number in range(1, 1000))],
        subgroups={HOSTILE: [HOSTILE] * 1000 + ["rest"] * 40},
        show_examples=[HOSTILE] * 1040,
    ).to_dict()
    sides = {"original": {"width": 64, "time_ms": 0.2}, "candidate": {"width": 9, "time_ms": 0.1}}
    point = {"speedup": 2.0, "size_mb": 1.0, "metric": 0.9, "drop": 0.01, "methods": ["prune"]}
    made = {"methods": ["int8"], "quantization": "static", "float_layers": ["head"]}
    return sec.Report(
        figures
        | {
            "layers": [
                {"name": f"encoder.layers.{n}.attention.output"} | sides for n in range(300)
            ],
            "frontier": [point | {"chosen": True}, point | {"speedup": None, "chosen": False}],
            "compression": made | {"factored": {HOSTILE: 12}},
        }
    )


@pytest.fixture(scope="module")
def pictured(trained):
    model, images, labels = trained
    options = {"ood_data": -images[:9], "checks": ["noise"], "show_examples": True}
    return sec.audit(model, nudged(model, 0.1), (images, labels), progress=False, **options)


def test_the_json_is_strict_and_every_key_is_documented(large, pictured, tmp_path):
    def refuse(constant):
        raise ValueError(constant)

    docs = Path(__file__).parents[1] / "docs"
    manual = (docs / "audit.md").read_text() + (docs / "tasks.md").read_text()
    constant = report_of(torch.ones(1, 1), torch.full((1, 1), torch.inf), torch.full((1,), 2.5))
    for report in (large, pictured, constant):
        report.save(tmp_path / "report.JSON")
        figures = json.loads((tmp_path / "report.JSON").read_text(), parse_constant=refuse)
        assert figures == report.to_dict()
        assert [key for key in (*figures, *figures["original"]) if f"`{key}`" not in manual] == []
        assert figures["verdict"].upper() in str(report)
    with pytest.raises(sec.SecateursError, match=r"\.html or \.json"):
        large.save(tmp_path / "report.pdf")


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.json")), ids=lambda file: file.stem)
def test_typed_figures_keep_every_key_even_unknown_ones(file):
    plain = json.loads(file.read_text()) | {"later": {"key": [1, 2]}, "extra": 3}
    plain["original"] |= {"later": "text"}
    plain["target"] = plain.get("target", {}) | {"later": True}
    figures = from_json(plain)
    assert figures.extra.keys() == {"version", "later", "extra"}
    assert figures.candidate.params == plain["candidate"]["params"]
    assert to_json(figures) == sec.Report(figures).to_dict() == plain


def test_merging_joins_notes_and_models_and_replaces_a_whole_verdict():
    first = Figures(
        verdict="pass",
        metric_name="accuracy",
        drop=0.0,
        drop_interval=(-0.1, 0.1),
        examples=9,
        original=ModelFigures(metric=0.5, metrics={"f1": 0.4}, params=7),
        notes=("a",),
    )
    own = ModelFigures(metric=3.0, metrics={"nll": 1.0})
    second = Figures(verdict="fail", metric_name="reward", drop=2.0, original=own, notes=("b",))
    assert to_json(merged(first, second, Figures())) == {
        "verdict": "fail",
        "metric_name": "reward",
        "drop": 2.0,
        "examples": 9,
        "original": {"metric": 3.0, "f1": 0.4, "nll": 1.0, "params": 7},
        "candidate": {},
        "notes": ["a", "b"],
    }


def test_the_terminal_gets_a_summary_without_control_codes(large):
    text = str(large)
    assert text.startswith("FAIL: Accuracy went from 100.00% to 96.06%, a drop of 3.94 points")
    assert all(part in text for part in ("Harmed classes: <img", "steered the search", "(rank 12)"))
    assert "\x1b" not in text
    assert len(text.splitlines()) < 50


def judged(name, before, after, bounds, verdict, **more):
    """Figures with a verdict at a limit of 0.01, on a drop halfway between the bounds."""
    return Figures(
        verdict=verdict,
        metric_name=name,
        original=ModelFigures(metric=before),
        candidate=ModelFigures(metric=after),
        max_drop=0.01,
        drop=sum(bounds) / 2,
        drop_interval=(bounds[0] - 0.02, bounds[1] + 0.02),
        drop_bounds=bounds,
        **more,
    )


def both_forms(figures):
    report = sec.Report(figures)
    return str(report), html.unescape(html.unescape(report._repr_html_()))


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (
            ("r2", 0.9, 0.895, (0.0045, 0.0055), "pass"),
            "R² went from 0.9000 to 0.8950, a drop of 0.005. With 95% confidence the drop is at "
            "most 0.0055; the limit is 0.01.",
        ),
        (
            ("accuracy", 0.9, 0.93, (-0.059, -0.001), "pass"),
            "Accuracy went from 90.00% to 93.00%, a drop of -3.00 points (an improvement). With "
            "95% confidence the drop is at most -0.10 points; the limit is 1.00 points.",
        ),
        (
            ("wer", 0.05, 0.07, (0.01003, 0.02997), "fail"),
            "Word error rate went from 5.00% to 7.00%, a drop in quality of 2.00 points. With 95% "
            "confidence the drop is at least 1.003 points; the limit is 1.000 points.",
        ),
        (
            ("psnr", 31.0, 31.0, (-0.2, 0.2), "undecided"),
            "PSNR stayed at 31.00 dB. The true drop may be anywhere from -0.2 dB to 0.2 dB; the "
            "limit is 0.01 dB.",
        ),
        (
            ("output_error", 0.0, 0.003, (0.002, 0.004), "fail"),
            "Output error went from 0.00% to 0.30%, a drop in quality of 0.30 points, but this "
            "metric misses harm to the outputs. See the notes.",
        ),
        (
            ("mrr", 0.1, 0.1, (-0.001, 0.001), "undecided"),
            "MRR stayed at 0.1000, but that is no evidence here. See the notes.",
        ),
    ],
)
def test_a_verdict_has_one_sign_and_quotes_only_its_own_bounds(arguments, sentence):
    summary, page = both_forms(judged(*arguments))
    assert summary.splitlines()[0] == f"{arguments[-1].upper()}: {sentence}"
    assert sentence in page


def test_tables_have_the_verdicts_sign(large):
    text = str(large)
    assert re.search(r"Accuracy .* 3\.94 points worse", text)
    assert re.search(r"rest \(harmed\) .* 100\.00 \(\d+\.\d+ to 100\.00\)", text)


@pytest.mark.parametrize("latency_ms", [0.00712, 1.3, 25_000.0])
def test_printed_latencies_divide_to_the_printed_speedup(latency_ms):
    old, new = ModelFigures(latency_ms=2.7 * latency_ms), ModelFigures(latency_ms=latency_ms)
    text = str(sec.Report(Figures(original=old, candidate=new, speedup=2.5)))
    found = re.search(r"([\d.,]+) ms.* ([\d.,]+) ms.* ([\d.]+)x as fast", text)
    before, after, speedup = (float(each.replace(",", "")) for each in found.groups())
    assert (after, speedup, round(before / after, 2)) == (latency_ms, 2.5, 2.5)


def test_the_tasks_metric_ignored_labels_and_the_expected_drop_are_shown():
    figures = judged(
        *("accuracy", 0.9, 0.886, (0.002, 0.026), "undecided"),
        task_metric=TaskMetric("entity_f1", 0.8, 0.775, 0.025, (0.01, 0.04)),
        ignored_labels=1200,
        expected_drop=0.004,
        expected_drop_interval=(0.003, 0.005),
        budget={"max_drop": 0.01},
        budget_met=True,
        frontier=(FrontierPoint(speedup=2.0, drop=0.004, output_error=0.0812, chosen=True),),
    )
    parts = (
        "2.50 points worse",
        "Entity F1, the task's own metric, has a drop of 2.50 points (95% interval 1.00 to 4.00)",
        "1,200 labels were ignored",
        "The expected drop is 0.40 points (95% interval 0.30 to 0.50)",
        "The counted drop is above the limit, but within its own noise",
        "8.12%",
    )
    for text in both_forms(figures):
        assert [part for part in parts if part not in text] == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_layers_are_timed_inside_an_encoder_with_a_padding_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(
        lambda net, x, pad: net.encoder(x, src_key_padding_mask=pad)[:, 0],
        encoder=nn.TransformerEncoder(layer, 1),
    ).eval()
    inputs = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[2], [5], [3]])
    with torch.no_grad():
        layers = layer_figures(model, model, Call(inputs, {}))
    assert {each.name: each.candidate.width for each in layers}["encoder.layers.0.linear1"] == 16


def test_a_model_that_refuses_hooks_loses_only_its_layer_times():
    def forward(net, x):
        assert not net.layer._forward_hooks
        return net.layer(x)

    model = Net(forward, layer=nn.Linear(4, 3))
    report = sec.audit(model, model, torch.randn(300, 4), progress=False).to_dict()
    assert (report["verdict"], "layers" in report, "speedup" in report) == ("pass", False, True)


def test_a_failure_in_the_class_figures_costs_only_them(monkeypatch):
    monkeypatch.setattr("secateurs._audit.findings.per_class.holm", lambda _: 1 / 0)
    labels = torch.arange(300) % 3
    report = report_of(logits_for(labels, 3), logits_for(labels, 3), labels).to_dict()
    assert (report["verdict"], "classes" in report) == ("pass", False)
    assert any("no figures for each class (ZeroDivisionError" in note for note in report["notes"])


def test_a_notebook_gets_the_same_page(large, tmp_path):
    large.save(tmp_path / "report.html")
    framed = re.fullmatch(r'<iframe sandbox [^>]*srcdoc="([^"]*)"></iframe>', large._repr_html_())
    assert html.unescape(framed[1]) == (tmp_path / "report.html").read_text()


def test_bare_counts_make_a_page_too(pictured, tmp_path):
    for report in (
        sec.prune(mlp(8, 16, 3), torch.randn(2, 8)).report,
        without_measurements(pictured),
    ):
        report.save(tmp_path / "report.html")
        text = (tmp_path / "report.html").read_text()
        assert "Parameters" in text
        assert "Accuracy" not in text


def test_the_users_examples_appear_only_on_request(trained):
    model, images, labels = trained
    report = sec.audit(model, nudged(model, 0.1), (images, labels), progress=False).to_dict()
    assert {key for each in report["worst_examples"] for key in each} == {
        "index",
        "original",
        "candidate",
        "confidence",
    }


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (360, 640)])
def test_in_a_browser(browser, large, pictured, tmp_path, width, height):
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for report, images in ((pictured, 12), (large, 0)):
        report.save(file := tmp_path / f"{images}.html")
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        requests.clear()
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth)") == [6] * images
        )
        table = page.locator("#headline").bounding_box()
        assert table["y"] + table["height"] <= height
        assert page.evaluate("document.documentElement.scrollHeight") < 8000
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("q").first.text_content() == HOSTILE
    assert page.locator("tr.harmed").count() == 2
