"""A Hopfield network of 256 levels replays a video (Ladwani and Ramasubramanian, 2021).

One matrix takes a frame to the next, and a second one settles the result. Both come from one joint
pseudo-inverse, since the paper's sum over cycles cannot recall exactly. All neurons fire at once.

The clip is an .npz file whose `frames` are 32x32 grey bytes. Ours are from Big Buck Bunny, by the
Blender Foundation (peach.blender.org). The photographs are an .npz file whose `images` are
Alex Krizhevsky's CIFAR-10 (www.cs.toronto.edu/~kriz/cifar.html), as bytes with channels last.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import secateurs as sec
from examples.comparison import by_magnitude, compare, paired, run, size

CYCLE = 32


def layers(pixels: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(pixels, hidden, False), nn.Linear(hidden, pixels, False))


def memory_of(cycles) -> nn.Sequential:
    """`cycles` is (cycles, frames, pixels)."""
    frames, following = (x.flatten(0, 1).double() for x in (cycles, cycles.roll(-1, 1)))
    inverse, model = torch.linalg.pinv(frames), layers(frames.shape[1], frames.shape[1])
    for layer, wanted in zip(model, (following, frames), strict=True):
        layer.weight.data = (inverse @ wanted).T.contiguous()
    return model.requires_grad_(False).eval()


def level(x):
    return x.round().clamp(0, 255)


def two_stages(model: nn.Sequential):
    def step(x):
        x = level(model[0](x))
        for _ in range(10):
            x = level(model[1](x))
        return x

    return step


def replayed(step, cycles, corrupted: float = 0):
    """Whether each frame comes back exactly, when every cycle is played from its first."""
    x = cycles[:, 0]
    x = torch.randint_like(x, 256).where(torch.rand_like(x) < corrupted, x)
    frames = [x := level(step(x)) for _ in range(cycles.shape[1])]
    return (torch.stack(frames, 1) == cycles.roll(-1, 1)).all(2).flatten().double()


def check_capacity(images) -> dict[int, float]:
    pixels, recalled = images.shape[1], {}
    for count in (pixels // 4, pixels - CYCLE, pixels + CYCLE):
        cycles = images[:count].unflatten(0, (-1, CYCLE))
        model = memory_of(cycles)
        both, first = (replayed(x, cycles).view(-1, CYCLE) for x in (two_stages(model), model[0]))
        noisy = replayed(two_stages(model), cycles, corrupted=0.05).mean()
        print(f"{count} photographs, two stages against one:", paired(both.mean(1), first.mean(1)))
        print(f"  with 5% of the cue's pixels random: {noisy:.1%}")
        recalled[count] = both.mean().item()
    return recalled


def in_int8(model: nn.Module, frames):
    size_mb = 1.1 * size(model) / 1e6
    result = sec.shrink(model, frames, size_mb=size_mb, methods=("int8",), eval_data=frames)
    with tempfile.TemporaryDirectory() as folder:
        result.save(folder, input_names=["frame"])
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    return lambda x: torch.from_numpy(session.run(None, {"frame": x.numpy()})[0])


def fitted(model: nn.Sequential, frames) -> nn.Module:
    """A narrow network by least squares, through the frames' leading singular vectors."""
    x = frames.double()
    basis = torch.linalg.svd(x, full_matrices=False).Vh[: model[0].out_features]
    model[0].weight.data = (basis @ x.roll(-1, 0).T @ torch.linalg.pinv(x).T).float()
    model[1].weight.data = basis.T.float()
    return model


def main(quick: bool, clip: Path | None = None, photographs: Path | None = None) -> dict:
    torch.manual_seed(0)
    pixels, length = (256, 24) if quick and not clip else (1024, 100)
    frames, images = torch.randint(256, (length, pixels)), torch.randint(256, (2 * pixels, pixels))
    if clip:
        frames = torch.tensor(np.load(clip)["frames"]).flatten(1)
    if photographs:
        images = torch.tensor(np.load(photographs)["images"].mean(3).round()).flatten(1)
    whole = frames[None].double()
    print("Paper: every pixel returns while there are fewer frames than neurons")
    print(f"Here: {replayed(two_stages(memory_of(whole)), whole).mean():.1%} of the clip's frames")
    *fewer, more = check_capacity(images.double()).values()

    # Both matrices have the rank of the number of frames, so this share can be lossless.
    frames, share = frames[:length].float(), (2 * length + 1) / frames.shape[1]
    model, options = memory_of(frames[None]).float(), {"params": share, "eval_data": frames}
    factored = sec.shrink(model, frames, methods=("lowrank",), **options)
    models = {"original": model, "secateurs": factored.model}
    if not quick:
        models["pruned"] = sec.shrink(model, frames, methods="prune", **options).model
        options["params"] = 0.9 * share
        models["a lower rank"] = sec.shrink(model, frames, methods=("lowrank",), **options).model
        models["magnitude"] = by_magnitude(model, frames[:2], share=share)
        models["from scratch"] = fitted(layers(frames.shape[1], 2 * length), frames)
        print(f"In int8: {replayed(in_int8(model, frames), frames[None]).mean():.1%} of the frames")
    scores = compare(models, lambda each: replayed(each, frames[None]), "Exact frames")
    return scores | {"within capacity": min(fewer), "beyond capacity": more}


if __name__ == "__main__":
    run(main, __doc__, clip="the video's frames", photographs="CIFAR-10's images")
