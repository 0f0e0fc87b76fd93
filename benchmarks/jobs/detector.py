"""YOLO, trained from its config on generated shapes."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw

from benchmarks.jobs.manual import COUNTED, costs, run_section

_SIZE = 96


def _draw_shapes(split: str, count: int, random: np.random.Generator) -> torch.Tensor:
    for kind in ("images", "labels"):
        Path("shapes", kind, split).mkdir(parents=True)
    images = []
    for number in range(count):
        image = Image.fromarray(random.integers(80, size=(_SIZE, _SIZE, 3), dtype=np.uint8))
        pen, lines = ImageDraw.Draw(image), []
        for _ in range(random.integers(1, 4)):
            kind, sides = random.integers(2), random.integers(16, 40, 2)
            corner = random.integers(_SIZE - sides)
            colour = tuple(random.integers(110, 256, 3).tolist())
            (pen.rectangle, pen.ellipse)[kind]([*corner, *(corner + sides)], colour)
            lines.append(" ".join(map(str, [kind, *(corner + sides / 2) / _SIZE, *sides / _SIZE])))
        image.save(f"shapes/images/{split}/{number}.png")
        Path(f"shapes/labels/{split}/{number}.txt").write_text("\n".join(lines))
        images.append(np.array(image))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def _keep_offline() -> None:
    """Stop Ultralytics from sending usage data, installing packages and fetching a font."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = str(Path.cwd())
    from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

    SETTINGS["runs_dir"] = str(Path("runs").resolve())  # or they would land in the repository
    (USER_CONFIG_DIR / "Arial.ttf").touch()


def run(config: str, quick: bool) -> dict:
    _keep_offline()
    from ultralytics import YOLO

    threads, random = torch.get_num_threads(), np.random.default_rng(0)
    images = _draw_shapes("train", 16 if quick else 512, random)
    _draw_shapes("val", 4 if quick else 128, random)
    layout = "train: images/train\nval: images/val\nnames: [box, disc]"
    Path("shapes.yaml").write_text(f"path: {Path('shapes').resolve()}\n{layout}")
    options = {"data": "shapes.yaml", "imgsz": _SIZE, "plots": False}
    training = {"epochs": 1 if quick else 12, "nbs": 16, "mosaic": 0, "val": False}
    (first := YOLO(config)).train(**options, **training)
    shutil.copyfile(first.trainer.last, "best.pt")
    torch.set_num_threads(threads)

    replacements = COUNTED | {'"epochs": 4': '"epochs": 1'} if quick else {}
    variables = run_section("An Ultralytics detector", replacements, images=images)
    report, deployed = variables["result"].report.to_dict(), YOLO("small/model.onnx", task="detect")
    scores = [report[side]["metric"] for side in ("original", "candidate")]
    scores.append(deployed.val(**options, batch=1).box.map)
    trained, file = YOLO(variables["trainer"].best).model, onnx.load("small/model.onnx")
    return costs(report) | {
        "quality": "mAP50-95 {:.3f}, cut {:.3f}, fine-tuned and in ONNX {:.3f}".format(*scores),
        "tuned_params": sum(p.numel() for p in trained.parameters()) / report["original"]["params"],
        "cut_layers": sorted({int(key.split(".")[1]) for key in variables["result"].plan.kept}),
        "names": variables["predictions"][0].names,
        "file": [file.graph.input[0].name, file.graph.output[0].name, file.opset_import[0].version],
        "metric_name": report["metric_name"],
    }
