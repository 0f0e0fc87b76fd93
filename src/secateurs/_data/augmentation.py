"""More examples from the same ones: crops and flips of images, and splices of texts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call

_MOST_CHANNELS, _LEAST_SIDE = 4, 16
_SMALL_SIDE = 64  # Up to it, images move by whole pixels, since resampling would blur them.
_SHIFT, _SMALLEST_CROP = 1 / 8, 0.6  # shares of a side
_SPLICED = 0.5  # the share of the texts
_LEAST_TOKENS = 4


def varied(call: Call) -> Call:
    """Vary a call by the kind of its inputs. One with neither images nor tokens stays as it is."""
    tensors = [each for each in trees.tensors(call) if each.shape[:1] == (call.size,)]
    if (image := next(filter(_is_image, tensors), None)) is not None:
        return _cropped_and_flipped(call, image)
    if (ids := next(filter(_is_text, tensors), None)) is not None:
        new = _spliced(ids, call.kwargs.get("attention_mask"))
        return trees.mapped(lambda tensor: new if tensor is ids else tensor, call)
    return call


def _is_image(tensor: Tensor) -> bool:
    sizes = sorted(tensor.shape[1:])
    is_shaped = len(sizes) == 3 and sizes[0] <= _MOST_CHANNELS and sizes[1] >= _LEAST_SIDE
    return is_shaped and sizes[0] != tensor.shape[2]


def _is_text(tensor: Tensor) -> bool:
    is_integer = tensor.dtype in (torch.int32, torch.int64)
    is_long = tensor.ndim == 2 and tensor.shape[1] >= _LEAST_TOKENS
    return is_integer and is_long and bool(tensor.max() > 1)


def _cropped_and_flipped(call: Call, image: Tensor) -> Call:
    """Every input with the image's height and width, such as a mask, moves with it."""
    is_channels_last = image.shape[3] <= _MOST_CHANNELS
    size = image.shape[1:3] if is_channels_last else image.shape[2:]
    grid, is_small = _random_grid(len(image), size, image.device), max(size) <= _SMALL_SIDE

    def moved(tensor: Tensor) -> Tensor:
        is_turned = is_channels_last and tensor.ndim == 4
        planes = tensor.movedim(3, 1) if is_turned else tensor
        if planes.ndim < 3 or (len(planes), planes.shape[-2:]) != (len(image), size):
            return tensor
        mode = "bilinear" if tensor.is_floating_point() and not is_small else "nearest"
        flat = planes.reshape(len(planes), -1, *size).float()
        flat = F.grid_sample(flat, grid.to(flat.device), mode, "reflection", align_corners=False)
        planes = flat.reshape(planes.shape).to(tensor.dtype)
        return planes.movedim(1, 3).contiguous() if is_turned else planes

    return trees.mapped(moved, call)


def _random_grid(count: int, size: torch.Size, device: torch.device) -> Tensor:
    offsets, sides = 2 * torch.rand(count, 2) - 1, torch.tensor(size[::-1])
    if max(size) <= _SMALL_SIDE:
        scales, offsets = torch.ones(count, 2), 2 * (offsets * _SHIFT * sides).round() / sides
    else:
        scales = torch.empty(count, 1).uniform_(_SMALLEST_CROP, 1).repeat(1, 2)
        offsets *= 1 - scales
    scales[:, 0] *= 2 * torch.randint(2, (count,)) - 1
    matrices = torch.cat([scales.diag_embed(), offsets[:, :, None]], 2)
    return F.affine_grid(matrices.to(device), [count, 1, *size], align_corners=False)


def _spliced(ids: Tensor, mask: object) -> Tensor:
    """Replace a span of some texts by the tokens that another text has in the same places.

    Each text's padding and its first and last token stay, so that no other input has to change.
    """
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        is_real = mask != 0
    ranks, count = is_real.cumsum(1), len(ids)
    is_inner = is_real & (ranks > 1) & (ranks < ranks[:, -1:])
    ends = (torch.rand(count, 2).sort(1).values * (torch.rand(count, 1) < _SPLICED)).to(ids.device)
    in_span = (ends[:, :1] < ranks / ranks[:, -1:]) & (ranks / ranks[:, -1:] < ends[:, 1:])
    return ids.roll(1, 0).where(in_span & is_inner & is_inner.roll(1, 0), ids)
