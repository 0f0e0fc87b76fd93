"""`augment="auto"`."""

import pytest
import torch
import torch.nn.functional as F
from nets import ResidualNet, enlivened
from reduced import smooth_images

import secateurs as sec
from secateurs._data.augmentation import varied
from secateurs._data.calls import Call


def test_a_small_image_is_only_shifted_by_whole_pixels_and_flipped():
    images = torch.randn(40, 3, 16, 24)
    found, moves = varied(Call((images,), {})).args[0], set()
    for old, new in zip(images, found, strict=True):
        (move,) = [
            (y, x, flip)
            for y in range(5)
            for x in range(7)
            for flip in (1, -1)
            if torch.equal(
                (new if flip > 0 else new.flip(2))[:, y:, x:][:, :12, :18], old[:, 2:14, 3:21]
            )
        ]
        moves.add(move)
    assert len(moves) > 20 and {flip for *_, flip in moves} == {1, -1}


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_mask_moves_with_its_photograph_and_other_inputs_stay(is_channels_last):
    images, other = smooth_images(6, 80), torch.randn(6, 5)
    mask = (images[:, 0] > 0).long()
    given = images.movedim(1, 3) if is_channels_last else images
    call = varied(Call((given, other), {"mask": mask}))
    red, new = call.args[0].select(3 if is_channels_last else 1, 0), call.kwargs["mask"]
    assert call.args[0].shape == given.shape and call.args[1] is other
    assert (new == (red > 0)).float().mean() > 0.98 and (new == mask).float().mean() < 0.8


@pytest.mark.parametrize("pads_left", [False, True])
def test_a_splice_keeps_the_padding_and_each_texts_first_and_last_token(pads_left):
    lengths, places = torch.randint(2, 13, (64, 1)), torch.arange(12)
    places = places.flip(0) if pads_left else places
    mask, ids = (places < lengths).long(), torch.arange(2, 2 + 64 * 12).view(64, 12)
    new = varied(Call((), {"input_ids": ids * mask, "attention_mask": mask})).kwargs["input_ids"]
    is_fixed = (places == 0) | (places >= lengths - 1)
    assert torch.equal(new[is_fixed], (ids * mask)[is_fixed]) and torch.equal(new > 0, mask > 0)
    assert 8 < (new != ids * mask).any(1).sum() < 40


def test_a_table_stays_as_it_is():
    call = Call((torch.randn(8, 5),), {})
    assert varied(call) is call


def test_a_student_that_has_few_images_learns_more_from_varied_ones():
    teacher, images, new = enlivened(ResidualNet(8)), smooth_images(5, 16), smooth_images(200, 16)
    cut = sec.prune(teacher, images, remove=0.25).model

    def error(augment):
        options = {"steps": 150, "augment": augment, "eval_data": new[:32], "progress": False}
        student = sec.distill(cut, teacher, images, **options)
        return F.mse_loss(student(new[32:]), teacher(new[32:]))

    assert error("auto") < error(None)
