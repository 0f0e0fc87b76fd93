"""Users' files: ordinary ones read like clean ones, and the others get a message."""

import gzip
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from users import WORDS, as_lists, examples_of, labels_of, noise, photos, text_model, timm_model

import secateurs as sec

TEXTS = ['"good" film', "bad, very bad; é", "very good"]
LABELS = ["positive", "negative", "positive"]
CLEAN = 'text,label\n"""good"" film",positive\n"bad, very bad; é",negative\nvery good,positive\n'
RAW_TSV = "sentence\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in zip(TEXTS, "101", strict=True))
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
        ("a.csv", "head,body\ngood,bad\n", "any of 'head', 'body'.*--text-column"),
        ("a.csv", "text,class,target\ngood,1,0\n", "--label-column"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.csv", "", "no examples"),
        ("a.jsonl", JSON_LINES[:-5], "line 5 is not a whole JSON"),
        ("a.jsonl", JSON_LINES + '\n{"Text": null, "y": "positive"}', "line 6"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.npz", ORDINARY["strings.npz"][:-30], "cannot be read"),
        ("a.npz", npz(text=np.array([{}])), "pickled"),
        ("a.xlsx", "", "ends in .csv"),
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
        ("a.npz", npz(X=np.asfortranarray([[1.5, 2], [3, -4]]), y=np.uint8([[2], [0]]))),
        ("a.npz", npz(arr_0=np.array([[1.5, 2], [3, -4]], ">f4"), arr_1=[2.0, 0.0])),
    ],
    ids=range(5),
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
