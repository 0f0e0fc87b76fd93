"""The command line reads pairs with queries, audio at any rate and COCO annotations."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import transformers
from PIL import Image
from task_models import (
    LETTERS,
    audited,
    ctc_tokenizer,
    sentences,
    tiny_bert,
    values,
    word_tokenizer,
)
from users import examples_of, run

import secateurs as sec
from secateurs._inputs.models.preprocessing import save_preprocessing, saved_preprocessing
from secateurs._report.figures import Figures

DETECTOR = """
import torch

class Detector(torch.nn.Module):
    def forward(self, images):
        count, _, height, width = images.shape
        boxes = torch.tensor([[[0.0, 0.0, width / 2, height / 4]]]).repeat(count, 1, 1)
        ones = torch.ones(count, 1)
        return {"boxes": boxes, "scores": ones, "labels": ones.long()}
"""


@pytest.fixture(autouse=True)
def _no_costs(monkeypatch):
    """Timing would export both models, and these tests look only at their quality."""
    monkeypatch.setattr("secateurs._api.audit.audit_costs", lambda *arguments: Figures())


def report_of(spec, options):
    result = run(f"audit {spec} {spec} {options} --json --quiet")
    assert result.exit_code in (0, 4), result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "Model"])
def test_pairs_are_ranked_by_their_query_column(tmp_path, head):
    model, tokenizer = tiny_bert(head, num_labels=1), word_tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    pairs = list(zip(np.repeat(sentences(4), 3).tolist(), sentences(12), strict=True))
    queries, labels = [f"Q{n // 3}" for n in range(12)], [1, 0, 0] * 4
    rows = [
        f"{q}\tA title\t{a}\t{b}\t{n}" for q, (a, b), n in zip(queries, pairs, labels, strict=True)
    ]
    (tmp_path / "pairs.tsv").write_text("\n".join(["qid\ttitle\tquestion\tsentence\tlabel", *rows]))
    spec, data = f"hf:{tmp_path / 'model'}", f"--data {tmp_path / 'pairs.tsv'}"
    wanted = audited(
        model, model, (pairs, labels), metric="mrr", queries=queries, tokenizer=tokenizer
    )
    report = report_of(spec, f"{data} --query-column qid --metric mrr")
    assert values(report) == values(wanted) and report["labelled"]
    assert (
        report_of(spec, f"{data} --query-column qid")["task_metric"]["original"]
        == values(wanted)[0]
    )
    assert "--query-column" in run(f"audit {spec} {spec} {data} --metric mrr").output
    assert "no column 'nope'" in run(f"audit {spec} {spec} {data} --query-column nope").output


@pytest.fixture
def ctc_model(tmp_path):
    config = transformers.Wav2Vec2Config(
        vocab_size=len(LETTERS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8],
        conv_kernel=[40],
        conv_stride=[40],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "model")
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    transformers.Wav2Vec2Processor(extractor, ctc_tokenizer(tmp_path)).save_pretrained(
        tmp_path / "model"
    )
    return f"hf:{tmp_path / 'model'}"


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


def test_audio_is_read_at_the_models_rate_from_folders_and_tables(tmp_path, ctc_model):
    (folder := tmp_path / "clips").mkdir()
    soundfile.write(folder / "a.wav", np.stack([1.5 * tone(44100), 0.5 * tone(44100)], 1), 44100)
    soundfile.write(folder / "b.flac", tone(8000), 8000)
    (folder / "a.txt").write_text("one")
    (folder / "1.trans.txt").write_text("b two words")
    (tmp_path / "clips.csv").write_text("file,text\nclips/a.wav,one\nclips/b.flac,two words\n")
    cells = [{"bytes": (folder / name).read_bytes(), "path": name} for name in ("a.wav", "b.flac")]
    pq.write_table(pa.table({"audio": cells, "text": ["one", "two words"]}), tmp_path / "c.parquet")
    for data in folder, tmp_path / "clips.csv", tmp_path / "c.parquet":
        examples = examples_of(ctc_model, data)
        assert [labels for _, labels in examples] == [["one"], ["two words"]]
        for inputs, _ in examples:
            heard = inputs["input_values"][0].numpy()
            assert heard[50:-50] == pytest.approx(tone(16000)[50:-50], abs=0.01)
    report = report_of(ctc_model, f"--data {folder}")
    assert report["task_metric"]["name"] == "wer" and report["task_metric"]["labelled"]
    assert values(report_of(ctc_model, f"--data {folder} --metric wer --no-labels")) == (0, 0)

    (saved := tmp_path / "saved").mkdir()
    save_preprocessing(examples.preprocessing, saved)
    assert saved_preprocessing(saved).processor.feature_extractor.sampling_rate == 16000
    (folder / "b.flac").write_bytes(b"not audio")
    with pytest.raises(sec.SecateursError, match=r"b\.flac' is not readable audio"):
        list(examples_of(ctc_model, folder))


def test_coco_boxes_follow_their_images_and_the_models_classes(tmp_path):
    (tmp_path / "net.py").write_text(DETECTOR)
    (folder := tmp_path / "val").mkdir()
    (tmp_path / "annotations").mkdir()
    sizes = {7: (40, 20), 8: (16, 32), 9: (20, 20)}
    for number, size in sizes.items():
        Image.new("RGB", size).save(folder / f"{number}.png")
    coco = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": w, "height": h}
            for n, (w, h) in sizes.items()
        ],
        "annotations": [
            {"image_id": n, "category_id": 18, "bbox": [0, 0, sizes[n][0] / 2, sizes[n][1] / 4]}
            for n in (7, 8)
        ],
        "categories": [{"id": 18, "name": "dog"}],
    }
    (file := tmp_path / "annotations" / "instances_val.json").write_text(json.dumps(coco))
    images = [(folder / f"{number}.png").read_bytes() for number in sizes]
    pq.write_table(pa.table({"image_id": [*sizes], "image": images}), tmp_path / "val.parquet")
    spec, options = f"{tmp_path / 'net.py'}:Detector", "--metric map --classes cat,dog"
    for data in folder, file, f"{tmp_path / 'val.parquet'} --annotations {file} --image-size 24":
        report = report_of(spec, f"--data {data} {options}")
        assert values(report) == pytest.approx((1, 1)) and report["labelled"]

    wrong = run(f"audit {spec} {spec} --data {folder} --metric map --classes cat,cow")
    assert "'dog'" in wrong.output and "--classes" in wrong.output
    Image.new("RGB", (8, 8)).save(folder / "stray.png")
    assert "stray.png" in run(f"audit {spec} {spec} --data {folder} {options}").output


@pytest.mark.slow
def test_a_speech_model_is_shrunk_and_audited_from_its_folder(tmp_path, ctc_model, quick_timing):
    (folder := tmp_path / "clips").mkdir()
    for number in range(10):
        noise = np.random.default_rng(number).uniform(-1, 1, 800 + 80 * number)
        soundfile.write(folder / f"{number}.wav", noise, 8000)
    options = f"--data {folder} --metric wer --json --quiet"
    result = run(f"shrink {ctc_model} {options} --params 0.95 -o {tmp_path / 'small'}")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["metric_name"] == "wer"
    audit = run(f"audit {tmp_path / 'small'} {tmp_path / 'small'} {options}")
    assert values(json.loads(audit.stdout)) == (0, 0)
