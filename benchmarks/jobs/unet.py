"""A U-Net that finds the bright parts of smooth, noisy fields."""

import lightning
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.jobs.manual import COUNTED, costs, run_section


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(lightning.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.down = nn.ModuleList([_stage(1, width), _stage(width, 2 * width)])
        self.bottom = _stage(2 * width, 4 * width)
        self.up = nn.ModuleList([_stage(6 * width, 2 * width), _stage(3 * width, width)])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image):
        x, skips = image, []
        for stage in self.down:
            skips.append(x := stage(x))
            x = F.max_pool2d(x, 2)
        x = self.bottom(x)
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)

    def training_step(self, batch, _):
        return F.binary_cross_entropy_with_logits(self(batch["image"]), batch["mask"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def _loader(count: int, size: int) -> DataLoader:
    fields = F.interpolate(torch.randn(count, 1, size // 8, size // 8), size, mode="bicubic")
    masks = (fields > 0.3).float()
    images = masks + torch.randn_like(masks)
    examples = [{"image": images[n], "mask": masks[n], "id": f"scan {n}"} for n in range(count)]
    return DataLoader(examples, 16)


def run(_: str, quick: bool) -> dict:
    count, size = (64, 16) if quick else (512, 32)
    model, loaders = UNet(), [_loader(count, size), _loader(count // 2, size)]
    lightning.Trainer(max_epochs=5, logger=False, enable_progress_bar=False).fit(model, loaders[0])
    given = {"model": model, "UNet": UNet, "train_loader": loaders[0]}
    replacements = COUNTED | {"256, 256": "64, 64"} if quick else {}
    variables = run_section(
        "A Lightning U-Net", replacements, **given, validation_loader=loaders[1]
    )

    large, report = _loader(2 if quick else 16, 8 * size), variables["result"].report.to_dict()
    session = onnxruntime.InferenceSession("small/model.onnx")

    def deployed(image: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"image": image.numpy()})[0])

    with torch.no_grad():
        models = model.eval(), deployed, variables["small"]
        before, after, reloaded = (variables["dice"](each, large).mean().item() for each in models)
    crops = " to ".join(f"{report[side]['metric']:.3f}" for side in ("original", "candidate"))
    return costs(report) | {
        "quality": f"Dice on crops {crops}; tuned, on large images {before:.3f} to {after:.3f}",
        "dice": [before, after, reloaded],
        "timed": report["target"]["inputs"],
    }
