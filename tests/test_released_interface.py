"""What releases have offered and written. Later ones add to it, and change only what they list."""

import json
from pathlib import Path

import pytest
import released_runs
from nets import ResidualNet, blobs, shrink
from surface import command_line_surface, key_paths, python_surface

import secateurs as sec
from secateurs._inputs.models.preprocessing import saved_preprocessing

pytestmark = pytest.mark.usefixtures("quick_timing")

RELEASE = Path(__file__).with_name("released") / "0.1.0"
INTERFACE = json.loads((RELEASE.with_name("0.2.0") / "interface.json").read_text())
# The defaults whose upgrade steps CHANGELOG.md gives, and what has become optional.
for name, option, default in [
    ("shrink", "methods", "'auto'"),
    ("shrink", "data", "None"),
    ("explore", "data", "None"),
    ("Target.__init__", "portable", "True"),
]:
    next(x for x in INTERFACE["signatures"][name] if x["name"] == option)["default"] = default
for command in ("shrink", "explore"):
    INTERFACE["commands"][command]["--methods"]["default"] = "auto"
    INTERFACE["commands"][command]["--portable"]["default"] = "True"
    INTERFACE["commands"][command]["--data"]["required"] = False
REPORTS = sorted(RELEASE.glob("**/report*.json"))


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_takes_the_same_arguments(name):
    released, present = INTERFACE["signatures"][name], python_surface()["signatures"][name]
    assert [each for each in present if each in released] == released
    added = [each for each in present if each not in released]
    assert all(each["kind"] == "KEYWORD_ONLY" and "default" in each for each in added)


def test_released_classes_keep_their_members_and_bases():
    present = python_surface()["classes"]
    for name, members in INTERFACE["classes"].items():
        assert set(members) <= set(present[name]), name


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_released_command_takes_the_same_flags(name):
    released, present = INTERFACE["commands"][name], command_line_surface()["commands"][name]
    assert {flag: present.get(flag) for flag in released} == released
    assert not any(present[flag]["required"] for flag in present.keys() - released.keys())


def test_exit_codes_keep_their_meaning():
    assert INTERFACE["exit_codes"].items() <= command_line_surface()["exit_codes"].items()


def test_the_same_calls_still_write_every_released_key():
    for name, report in released_runs.reports():
        released = json.loads((RELEASE / f"reports/report-{name}.json").read_text())
        missing = key_paths(released) - key_paths(report.to_dict())
        if name == "max_drop":  # Its cut follows the clock, and decides whether these apply.
            missing = {key for key in missing if not key.startswith(("worst_", "examples_needed"))}
        assert missing == set(), name


@pytest.mark.parametrize("file", REPORTS, ids=lambda file: file.stem)
def test_a_released_report_opens_whole(file, tmp_path):
    figures = json.loads(file.read_text())
    report = sec.Report(figures)
    assert report.to_dict() == figures
    report.save(tmp_path / "report.html")
    for text in (str(report), (tmp_path / "report.html").read_text()):
        assert "Parameters" in text


def test_released_preprocessing_opens():
    saved = saved_preprocessing(RELEASE)
    assert (saved.kind, saved.classes) == ("image", ["cat", "dog"])
    assert (saved.image.crop, saved.image.mean, saved.image.std) == ([6, 6], [0.5], [0.25])


def test_a_released_profile_still_steers_shrink():
    profile = json.loads((RELEASE / "profile.json").read_text())
    target = sec.Target(profile=RELEASE / "profile.json")
    with pytest.raises(sec.BudgetError) as caught:
        shrink(ResidualNet(), blobs(32)[0], speedup=1000, target=target)
    report = caught.value.best.report.to_dict()
    assert report["original"]["latency_ms"] == profile["models"]["float"]["latency_ms"]
    assert report["target"]["predicted"]
    assert report["candidate"]["params"] < report["original"]["params"] / 2
