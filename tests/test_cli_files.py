"""Users' files: ordinary ones read like clean ones, and the others get a message."""

import csv
import gzip
import io
import json
import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from users import WORDS, as_lists, examples_of, labels_of, noise, photos, text_model, timm_model

import secateurs as sec
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.files import delimited
from secateurs._inputs.models import open_models
from secateurs._inputs.options import ReadOptions
from secateurs._progress import Progress

TEXTS = ['"good" film', "bad, very bad; é", "very good"]
LABELS = ["positive", "negative", "positive"]
CLEAN = 'text,label\n"""good"" film",positive\n"bad, very bad; é",negative\nvery good,positive\n'
RAW_TSV = "sentence\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in zip(TEXTS, "101", strict=True))
ROWS = [*zip(TEXTS, LABELS, strict=True)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSON_LINES = "\n\n".join(
    json.dumps({"Text": t, "y": y}) for t, y in zip(TEXTS, LABELS, strict=True)
)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return timm_model(tmp_path_factory.mktemp("timm") / "model")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own.py").write_text(
        "from torch import nn\n"
        "def table(): return nn.Linear(2, 3)\n"
        "def number(): return nn.Linear(2, 1)\n"
        "def images(): return nn.Sequential(\n"
        "    nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
    )


def written(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def parquet(metadata=None, **columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), buffer)
    return buffer.getvalue()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def xlsx(**sheets):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def with_names(*names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    return {"huggingface": json.dumps({"info": {"features": features}})}


ORDINARY = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": CLEAN.replace(",p", ";p").replace(",n", ";n").replace(",l", ";l"),
    "headers.csv": CLEAN.replace("text,label", " Text , LABEL ").replace(",pos", ", Pos"),
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "title.csv": "Reviews, by date, 2024\n\n" + CLEAN,
    "zipped.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "raw.tsv": RAW_TSV,
    "quoted.tsv": RAW_TSV.replace('"good" film', '"""good""\nfilm"'),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode(), mtime=0),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "lists.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "by-column.json": json.dumps({"text": dict(enumerate(TEXTS)), "y": dict(enumerate(LABELS))}),
    "by-row.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": ["text", "label"], "index": [0, 1, 2], "data": ROWS}),
    "sheet.xlsx": xlsx(data=[["text", "label"], *ROWS]),
    "title.xlsx": xlsx(data=[["Reviews"], [], [None, "Tweet", "Y"], *([None, *r] for r in ROWS)]),
    "other-name.parquet": parquet(id=[1, 2, 3], tweet=TEXTS, label=[True, False, True]),
    "other-order.parquet": parquet(with_names("positive", "negative"), text=TEXTS, label=[0, 1, 0]),
    "strings.npz": npz(text=TEXTS, labels=LABELS),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_text_files(bert, name):
    ((inputs, labels),) = examples_of(bert, written(name, ORDINARY[name]))
    texts = [" ".join(WORDS[n] for n in row[1:] if n) for row in inputs["input_ids"]]
    assert texts == ['" good " film', "bad , very bad ; é", "very good"]
    assert labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "good, bad,positive\n", "line 5 has 3 cells"),
        ("a.csv", CLEAN + '"good,positive\n', "line 5 has a stray quote"),
        ("a.csv", CLEAN + "good,\n", "line 5 has no label"),
        ("a.csv", CLEAN.encode("latin-1"), "line 3 is not UTF-8"),
        ("a.csv", CLEAN + "film,so-so\n", "(?s)'so-so'.*'NEGATIVE', 'POSITIVE'.*line 5"),
        ("a.csv", "text,label\ngood,1\nbad,2\n", "(?s)'1', '2'.*line 3"),
        ("a.csv", "head,body\ngood,bad\n", "both, as in --text-column 'head' --text-column 'body'"),
        ("a.csv", "text,class,target\ngood,1,0\n", "--label-column"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.csv", "", "no examples"),
        ("a.jsonl", JSON_LINES[:-5], "line 5 is not a whole JSON"),
        ("a.jsonl", JSON_LINES + '\n{"Text": null, "y": "positive"}', "line 6"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.npz", ORDINARY["strings.npz"][:-30], "cannot be read"),
        ("a.npz", npz(text=np.array([{}])), "pickled"),
        ("a.xls", "", "ends in .csv"),
        ("a.xlsx", "", "cannot be read"),
        ("a.xlsx", ORDINARY["strings.npz"], "cannot be read"),
        ("a.xlsx", xlsx(data=[["text", "label"], *ROWS, ["good"]]), "'data', row 5 has no label"),
        ("a.json", json.dumps(RECORDS, indent=0)[:-5], "line 12, column .* is not valid JSON"),
        ("a.json", json.dumps([*RECORDS, {"text": "bad"}]), "index 3 has no 'label'"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "arrays 'train', 'test'"),
        ("a.json", json.dumps([{"text": "bad"}, *RECORDS]), "index 0 has no 'label'"),
        ("a.json", "[]", "no examples"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_corrupt_or_ambiguous_file_is_named_with_its_row(bert, name, content, message):
    with pytest.raises(sec.SecateursError, match=message) as error:
        list(examples_of(bert, written(name, content)))
    assert name in str(error.value)


def test_options_name_the_columns_and_the_classes(bert):
    file = written("a.csv", "Head,Body,Stars\ngood,bad,high\nfilm,very,low\n")
    options = {"input_column": ["body", "head"], "label_column": "stars", "classes": "low,high"}
    ((inputs, labels),) = examples_of(bert, file, **options)
    assert [WORDS[n] for n in inputs["input_ids"][0] if n > 2] == ["bad", "good"]
    assert labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ",a,b,target\n0,1.5,2,2\n1,3,-4,0\n"),
        ("a.csv", "Export\nid;a;b;Class\n7;1,5;2;2\n8;3;-4;0\n"),
        ("a.jsonl", '{"x": [1.5, 2], "y": 2}\n{"x": [3.0, -4], "y": 0}'),
        ("a.json", '[{"a": 1.5, "b": 2, "y": 2}, {"y": 0, "b": -4, "a": 3}]'),
        ("a.xlsx", xlsx(data=[["Export"], ["id", "a", "b", "y"], [7, 1.5, 2, 2], [8, 3, "-4", 0]])),
        ("a.npz", npz(X=np.asfortranarray([[1.5, 2], [3, -4]]), y=np.uint8([[2], [0]]))),
        ("a.npz", npz(arr_0=np.array([[1.5, 2], [3, -4]], ">f4"), arr_1=[2.0, 0.0])),
    ],
    ids=range(7),
)
def test_numbers(name, content):
    batches = examples_of("own.py:table", written(name, content))
    assert as_lists(batches) == [[[[1.5, 2], [3, -4]], [2, 0]]]


def test_numbers_to_predict_and_numbers_that_are_missing():
    file = written("a.csv", "a,b,y\n1,2,0.5\n3,4,7\n")
    assert labels_of(examples_of("own.py:number", file)) == [0.5, 7]
    with pytest.raises(sec.SecateursError, match=r"line 3 has '\?' in 'b'"):
        examples_of("own.py:table", written("a.csv", "a,b\n1,2\n3,?\n"))
    with pytest.raises(sec.SecateursError, match=r"float32\[1, 3\].*'a', 'b', 'c'"):
        examples_of("own.py:table", written("a.csv", "a,b,c\n1,2,3\n"))


@pytest.mark.parametrize("line", [1, 2, 40])
def test_an_overlong_cell_is_named_with_its_line(monkeypatch, line):
    monkeypatch.setattr(delimited, "_LONGEST_CELL", 1000)
    rows = ["a,b", *["1,2"] * 50]
    rows[line - 1] = "x" * 1001 + ",2"
    try:
        with pytest.raises(sec.SecateursError, match=f"line {line} has .*over 1,000 characters"):
            list(examples_of("own.py:table", written("a.csv", "\n".join(rows))))
    finally:
        csv.field_size_limit(2**17)


def test_a_workbook_says_which_of_its_sheets_is_read(bert):
    sheets = {"notes": [["Made in May"], ["by us"]], "data": [["text", "label"], *ROWS]}
    with pytest.warns(UserWarning, match="sheet 'data' .* not 'notes'"):
        assert labels_of(examples_of(bert, written("a.xlsx", xlsx(**sheets)))) == [1, 0, 1]


def read_after(first, second, model="own.py:table"):
    """Read the file `second` as --eval-data is read, after `first`."""
    preprocessing = examples_of(model, first).preprocessing
    module = open_models([model], ReadOptions()).first
    return as_lists(open_examples(second, module, preprocessing, ReadOptions(), Progress(False)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "y,b,a\n2,20,10\n"),
        ("b.csv", "B,weight,A,y\n20,5,10,2\n"),
        ("b.jsonl", '{"b": 20, "a": 10, "y": 2}'),
        ("b.npz", npz(x=[[10.0, 20.0]], y=[2])),
    ],
    ids=range(4),
)
def test_a_second_file_s_columns_are_matched_by_name(name, content):
    first = written("a.csv", "a,b,y\n1,2,0\n")
    assert read_after(first, written(name, content)) == [[[[10, 20]], [2]]]


def test_a_table_may_follow_an_array_of_its_features():
    first, second = written("a.npz", npz(x=[[1.0, 2.0]])), written("b.csv", "x,z\n3,4\n")
    assert read_after(first, second) == [[[[3, 4]]]]


def test_a_second_file_that_lacks_an_input_column_is_refused(bert):
    with pytest.raises(sec.SecateursError, match=r"'b\.csv' has no column 'b'"):
        read_after(written("a.csv", "a,b\n1,2\n"), written("b.csv", "a,c\n1,2\n"))
    pairs = written("a.csv", "question,sentence\ngood,bad\n")
    with pytest.raises(sec.SecateursError, match="no column 'question'"):
        read_after(pairs, written("b.csv", "sentence\nbad\n"), bert)
    renamed = written("b.csv", "hypothesis,premise\nbad,good\n")
    assert read_after(pairs, renamed, bert) == as_lists(examples_of(bert, pairs))


def deep_images(*arrays, **options):
    """Save the arrays as TIFF files, and return their pixels as read, from 0 to 255."""
    Path("deep").mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(f"deep/{number}.tif")
    (((pixels,), _),) = examples_of("own.py:images", Path("deep"), **options)
    return pixels[:, 0].numpy() * 255


RAMP = np.linspace(0, 1, 16).reshape(4, 4)


@pytest.mark.parametrize(
    ("dtype", "white", "is_announced"),
    [
        ("float32", 1, False),
        ("float32", 255, True),
        ("int32", 255, True),
        ("int32", 65535, True),
        ("uint16", 255, True),
        ("uint16", 4095, True),
        (">u2", 65535, False),
    ],
)
def test_deep_images_share_one_white_level(recwarn, dtype, white, is_announced):
    dark, bright = ((RAMP * white * share).astype(dtype) for share in (0.05, 1))
    assert np.abs(deep_images(dark, bright) - [RAMP * 255 * 0.05, RAMP * 255]).max() < 1.1
    assert any(f"{white} is taken as white" in str(w.message) for w in recwarn) == is_announced


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([RAMP * 1.02], "up to 1.02.*--pixel-max"),
        ([RAMP * 1e6], "--pixel-max"),
        ([RAMP - 0.5], "negative"),
        ([RAMP * np.nan], "NaN"),
        ([RAMP, RAMP * 255], r"0\.tif' .* would be black"),
    ],
)
def test_deep_images_of_an_unclear_scale_are_refused(arrays, message):
    with pytest.raises(sec.SecateursError, match=message):
        deep_images(*(array.astype("float32") for array in arrays))


def test_the_white_level_can_be_given():
    array = (RAMP * 10).astype("float32")
    assert np.abs(deep_images(array, pixel_max=20) - RAMP * 255 / 2).max() < 0.6
    with pytest.raises(sec.SecateursError, match="up to 10, above --pixel-max 5"):
        deep_images(array, pixel_max=5)


def tiff(pixels, bits, channels):
    """Write a row of two pixels by hand, in depths that Pillow reads but does not write."""
    tags = {256: 2, 257: 1, 258: bits, 262: 2 if channels == 3 else 1, 273: 8, 277: channels}
    entries = [struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    start = b"II*\0" + struct.pack("<I", 20) + pixels.ljust(12, b"\0")
    Path("deep").mkdir(exist_ok=True)
    written("deep/0.tif", start + struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4))


def test_twelve_bit_images_are_scaled_or_refused():
    tiff(bytes.fromhex("333111"), bits=12, channels=1)
    assert deep_images().round().tolist() == [[[51, 17]]]
    tiff(struct.pack("<6H", *[65535] * 3, *[4095] * 3), bits=16, channels=3)
    assert deep_images().round().tolist() == [[[255, 15]]]
    tiff(struct.pack("<6H", *[4095] * 6), bits=16, channels=3)
    with pytest.raises(sec.SecateursError, match="at most 12 of their bits"):
        deep_images()


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_each_image_of_a_folder_counts_once_and_the_rest_is_counted_aloud():
    folder = photos(Path("photos"), each=2)
    photos(Path("elsewhere"), ["more", "unrelated"], each=1)
    noise().save("photos/dog/plain.ppm")
    for name in ("notes.txt", "cat/a.heic", "cat/b.HEIC"):
        written(folder / name, "")
    links = {
        "cat/up": "..",
        "cat/out": "../..",
        "cat/a-dog": "../dog",
        "cat/a-dog.png": "../dog/0.png",
        "cat/gone.png": "nowhere",
        "dog/more": "../../elsewhere/more",
        "dog/more-again": "more",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    expected = r"6 images\. Skipped 3 files .*2 \.heic, 1 \.txt.* and 6 broken or repeating links"
    with pytest.warns(UserWarning, match=expected):
        assert labels_of(examples_of("own.py:images", folder)) == [0, 0, 1, 1, 1, 1]


def test_ordinary_images_read_like_clean_ones():
    grey, colour = noise().convert("L"), noise().quantize(16).convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = {
        "a.png": (grey, grey, {}),
        "b.PNG": (colour.convert("RGBA"), colour, {}),
        "c.tiff": (colour.convert("CMYK"), colour, {}),
        "d.gif": (noise().quantize(16), colour, {}),
        "e.png": (colour.rotate(90, expand=True), colour, {"exif": turned}),
        "f.png": (Image.fromarray(np.asarray(grey).astype("uint16") * 257), grey, {}),
        "g.JPG": (Image.new("RGB", grey.size, "white"), Image.new("L", grey.size, 255), {}),
    }
    Path("photos").mkdir()
    for name, (image, _, options) in forms.items():
        image.save(f"photos/{name}", **options)
    for stray in (".DS_Store", "._a.png", "Thumbs.db"):
        written(f"photos/{stray}", "junk")
    (((pixels,), labels),) = examples_of("own.py:images", Path("photos"))
    clean = np.stack([image.convert("RGB") for _, image, _ in forms.values()])
    assert torch.equal(pixels, torch.from_numpy(clean).permute(0, 3, 1, 2) / 255)
    assert labels is None


def test_images_are_the_same_in_every_container(resnet):
    files = sorted(photos(Path("photos")).glob("*/*"))
    names, arrays = [file.parent.name for file in files], np.stack([*map(Image.open, files)])
    expected = as_lists(examples_of(resnet, Path("photos")))
    assert expected[0][1] == [1, 1, 1, 0, 0, 0]  # by the model's names, not by the alphabet
    for name, content in {
        "a.parquet": parquet(image=[{"bytes": file.read_bytes()} for file in files], label=names),
        "a.csv": "\n".join(["file,label", *(f"{file},{file.parent.name}" for file in files)]),
        "a.npz": npz(images=arrays, labels=names),
        "b.npz": npz(images=arrays.transpose(0, 3, 1, 2), labels=expected[0][1]),
    }.items():
        assert as_lists(examples_of(resnet, written(name, content))) == expected


def test_folders_of_images_that_cannot_be_used(resnet):
    assert labels_of(examples_of("own.py:images", photos(Path("a"), each=1))) == [0, 1]
    with pytest.raises(sec.SecateursError, match=r"(?s)'cat', 'fox'.*'dog', 'cat'"):
        examples_of(resnet, photos(Path("b"), ["cat", "fox"]))
    with pytest.raises(sec.SecateursError, match="splits 'train', 'val'"):
        examples_of("own.py:images", photos(Path("c"), ["train", "val"]))
    noise(size=(5, 5)).save("a/dog/small.png")
    with pytest.raises(sec.SecateursError, match=r"small\.png.*--image-size"):
        list(examples_of("own.py:images", Path("a")))
    written("a/dog/torn.png", Path("a/dog/0.png").read_bytes()[:99])
    with pytest.raises(sec.SecateursError, match=r"torn\.png' is not a readable image"):
        list(examples_of("own.py:images", Path("a"), image_size="4"))


@pytest.mark.parametrize("name", ["a.npz", "a.csv"])
def test_a_large_sorted_file_is_sampled_all_over_and_never_held(name):
    labels = np.arange(6000) // 2000
    if name == "a.npz":
        model, file = (
            "own.py:images",
            written(name, npz(x=np.zeros((6000, 3, 16, 16)), y=labels // 2)),
        )
    else:
        rows = [f"{'0' * 6000},1,{label // 2}" for label in labels]
        model, file = "own.py:table", written(name, "\n".join(["a,b,y", *rows]))
    examples_of(model, file)
    tracemalloc.start()
    sampled = labels_of(examples_of(model, file).sample(150, seed=0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sampled) == 150
    assert 35 < sum(sampled) < 65
    assert peak < 36e6 / 4
