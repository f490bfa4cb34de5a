import numpy as np
import pytest
import torch
from PIL import Image

from steadyrun import viz


@pytest.fixture
def render(tmp_path):
    def pixels(images, **options):
        with Image.open(viz.save_grid(images, tmp_path / "new" / "a.png", **options)) as image:
            return np.array(image)

    return pixels


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, np.array])
@pytest.mark.parametrize("shape", [(3, 5, 6), (2, 4, 3, 5, 6)])
def test_denormalize_undoes_normalisation(kind, shape):
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
    images = torch.rand(shape)
    first = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    torch.testing.assert_close(viz.denormalize(first, kind(mean), kind(std), -3), images)
    last = viz.denormalize(first.movedim(-3, -1).numpy(), kind(mean), kind(std))
    np.testing.assert_allclose(last, images.movedim(-3, -1).numpy(), atol=1e-6)


def test_denormalize_refuses_integers_and_misplaced_channels():
    with pytest.raises(TypeError, match=r"torch\.uint8"):
        viz.denormalize(torch.ones(2, 3, dtype=torch.uint8), 0, 1)
    with pytest.raises(ValueError, match="Set channel_dim"):
        viz.denormalize(torch.ones(3, 5, 1), 0, [1, 1, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_values_are_clamped(render, dtype):
    row = torch.tensor([[1.02, -0.1, 0.25, torch.nan, torch.inf]], dtype=dtype, requires_grad=True)
    assert render(row).tolist() == [[255, 0, 64, 0, 255]]


def test_ranges(render):
    row = torch.tensor([[-1.0, 0, 1]])
    assert render(row, value_range=(-1, 1)).tolist() == [[0, 128, 255]]
    assert render(row, mean=0.5, std=0.5).tolist() == [[0, 128, 255]]
    assert render(row > 0).tolist() == [[0, 0, 255]]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_uint8_keeps_its_pixels_in_any_layout(render, channels):
    image = np.random.default_rng(0).integers(0, 256, (5, 6, channels), dtype=np.uint8)
    for given in (image, [image], torch.tensor(image).permute(2, 0, 1), image[None, None]):
        assert np.array_equal(render(given), image.squeeze())
    assert np.array_equal(render(image[::-1]), image[::-1].squeeze())


def test_a_batch_wraps_and_each_clip_has_a_row(render):
    def tiles(values, *shape):
        return values.to(torch.uint8).view(*values.shape, 1, 1, 1).expand(*values.shape, *shape)

    batch = render(tiles(torch.arange(5), 3, 6, 6), columns=3)
    assert batch[::8, ::8, 0].tolist() == [[0, 1, 2], [3, 4, 255]]
    clips = tiles(torch.arange(18).view(2, 9), 3, 6, 6)
    for given in (clips, clips.movedim(2, -1), clips.movedim(2, 1)):
        assert render(given, frames=3)[::8, ::8, 0].tolist() == [[0, 4, 8], [9, 13, 17]]
    assert render(clips).shape == (14, 70, 3)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (torch.ones(2, 64, 5, 5), {}, r"shape \(2, 64, 5, 5\)"),
        (torch.ones(0, 3, 5, 5), {}, "not that of images"),
        ([torch.ones(5, 5), torch.ones(6, 6)], {}, "one shape"),
        (torch.ones(5, 5, dtype=torch.int64), {}, "Pass value_range"),
        (torch.ones(5, 5), {"mean": 0.5}, "both mean and std"),
        (torch.ones(5, 5), {"value_range": (1, 1)}, "rise"),
        (torch.ones(5, 5), {"frames": 2}, "for clips"),
        ("cat.png", {}, "got a str"),
    ],
)
def test_bad_images_write_nothing(tmp_path, images, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        viz.save_grid(images, tmp_path / "a.png", **options)
    assert not list(tmp_path.iterdir())


def test_the_default_device_does_not_matter(render):
    clips = torch.rand(2, 5, 3, 6, 6)
    expected = render(clips, mean=0.1, std=0.5, frames=2)
    with torch.device("meta"):
        assert np.array_equal(render(clips, mean=0.1, std=0.5, frames=2), expected)


@pytest.mark.gpu
def test_cuda_input(render):
    assert render(torch.ones(2, 2, device="cuda"), mean=0, std=1).tolist() == [[255, 255]] * 2
