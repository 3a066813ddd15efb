"""Several directories and torch datasets as training and validation images."""

import json
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from helpers import make_photo, save_with_pillow
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from sr_moo import InputError
from sr_moo.data.dataset import load_images, load_inputs
from sr_moo.data.sources import parse_sources, serialize_image_setting
from sr_moo.images import downscale

PHOTOS = [make_photo(index) for index in range(4)]  # those of `images["train"]`
PATCH = 12
Sample = namedtuple("Sample", "gt lq")


class MappedPhotos(Dataset):
    def __init__(self, convert):
        self.convert = convert

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, index):
        return self.convert(PHOTOS[index])


class StreamedPhotos(IterableDataset):
    def __len__(self):
        return len(PHOTOS)

    def __iter__(self):
        return iter(PHOTOS)


def to_tensor(pixels):
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def darken(hr):
    return downscale(hr, 2) // 2


def load_training_set(train, scale=2, **settings):
    return load_images(train, None, scale, PATCH, **settings)[0]


def save_photos(directory, convert=np.asarray, indices=range(4)):
    for index in indices:
        save_with_pillow(convert(PHOTOS[index]), directory / f"{index}.png")
    return directory


def assert_same_images(actual, expected):
    assert actual.fingerprint == expected.fingerprint and actual.task == expected.task
    np.testing.assert_equal(list(actual), list(expected))


@pytest.mark.parametrize(
    "dataset",
    [
        MappedPhotos(Image.fromarray),
        MappedPhotos(lambda hr: (Image.fromarray(hr), 7)),  # as torchvision's ImageFolder
        MappedPhotos(lambda hr: {"image": Image.fromarray(hr).convert("RGBA"), "path": "a.png"}),
        MappedPhotos(to_tensor),
        MappedPhotos(lambda hr: to_tensor(hr).requires_grad_()),
        MappedPhotos(lambda hr: torch.tensor(hr).permute(2, 0, 1)),
        MappedPhotos(lambda hr: hr / 255),
        TensorDataset(torch.stack(list(map(to_tensor, PHOTOS))), torch.arange(4)),
        PHOTOS,
        np.array(PHOTOS),
    ],
)
def test_dataset_of_hr_images_equals_their_directory(dataset, images):
    assert_same_images(load_training_set(dataset), load_training_set(images["train"]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda hr: (to_tensor(darken(hr)), to_tensor(hr)),
        lambda hr: [Image.fromarray(hr), darken(hr), "name"],
        lambda hr: {"lq": darken(hr), "GT": hr, "kernel": np.ones((5, 5))},
        lambda hr: Sample(hr, darken(hr)),
    ],
)
def test_dataset_of_pairs_equals_their_directories(convert, images, tmp_path):
    expected = load_training_set(images["train"], train_lr=save_photos(tmp_path, darken))
    actual = load_training_set(MappedPhotos(convert))
    assert_same_images(actual, expected)
    assert actual.has_paired_lr


def add_transparent_corner(hr):
    alpha = np.full(hr.shape[:2], 255, np.uint8)
    alpha[:20, :20] = 0
    return np.dstack([hr, alpha])


def convert_to_12_bits(hr):
    return hr[..., 1].astype(np.uint16) * 16


@pytest.mark.parametrize(
    ("convert_file", "convert_item", "settings"),
    [
        (add_transparent_corner, Image.fromarray, {}),
        (lambda hr: Image.fromarray(hr).quantize(), lambda image: image, {}),
        (convert_to_12_bits, Image.fromarray, {}),
        (convert_to_12_bits, lambda gray: torch.tensor(gray[None] / 4095), {"peak": 4095, "channels": 1}),
    ],
)
def test_dataset_keeps_transparency_palette_and_bit_depth(convert_file, convert_item, settings, tmp_path):
    expected = load_training_set(save_photos(tmp_path, convert_file), **settings)
    dataset = MappedPhotos(lambda hr: convert_item(convert_file(hr)))
    assert_same_images(load_training_set(dataset, **settings), expected)


def test_several_sources_equal_one_directory(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = save_photos(tmp_path / "a", indices=[2]), save_photos(tmp_path / "b", indices=[0, 1, 3])
    assert_same_images(load_training_set([first, "b"]), load_training_set(images["train"]))
    assert_same_images(load_training_set([MappedPhotos(np.asarray)]), load_training_set(images["train"]))
    assert_same_images(load_training_set([second, np.array(PHOTOS[2:3])]), load_training_set(images["train"]))

    lr_directories = [save_photos(tmp_path / "c", darken, [2]), save_photos(tmp_path / "d", darken, [0, 1, 3]).name]
    expected = load_training_set(images["train"], train_lr=save_photos(tmp_path / "e", darken))
    assert_same_images(load_training_set([first, second], train_lr=lr_directories), expected)
    inputs = [load_inputs(sources, None, 2, PATCH)[0] for sources in ([first, second], PHOTOS)]
    assert_same_images(*inputs)
    with pytest.raises(InputError, match="one directory for each of the 2 in train, in the same order, got 1"):
        load_training_set([first, second], train_lr=lr_directories[0])
    with pytest.raises(InputError, match=r"train lists .*2\.png twice"):
        load_training_set([first, "a"])


def test_random_transforms_are_seeded_and_reported(caplog):
    def crop_randomly(hr):
        return hr[random.randrange(20) :, np.random.randint(20) : -int(torch.randint(1, 9, ()))]

    random.seed(1)
    first = load_training_set(MappedPhotos(crop_randomly))
    assert random.random() == random.Random(1).random()
    assert_same_images(load_training_set(MappedPhotos(crop_randomly)), first)
    assert "train has random transforms" in caplog.text


def test_validation_item_that_duplicates_a_training_image_is_rejected(images):
    with pytest.raises(InputError, match=r"item 0 of val is a near duplicate of the training image .*1\.png"):
        load_images(images["train"], [PHOTOS[1][:, ::-1]], 2, PATCH)


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (MappedPhotos(lambda hr: to_tensor(hr) * 2 - 1), {}, r"Item 0 of train has floats from -0\.\d+ to"),
        (MappedPhotos(lambda hr: hr * 1.0), {}, "divide values of up to 255 by 255"),
        (MappedPhotos(lambda hr: (darken(hr) * 1.0, hr)), {}, "The LR image in item 0 of train has floats"),
        (MappedPhotos(lambda hr: hr * np.nan), {}, "not finite"),
        (MappedPhotos(lambda hr: hr.astype(np.int64)), {}, "dtype int64, whose range is ambiguous"),
        (MappedPhotos(lambda hr: hr[:3]), {}, r"\(3, 80, 3\), in which the channel axis is ambiguous"),
        (MappedPhotos(lambda hr: hr[None]), {}, "Remove any batch axis"),
        (MappedPhotos(lambda hr: (hr // 2, hr)), {"scale": 1}, "ambiguous which is the target"),
        (MappedPhotos(lambda hr: (hr, hr, hr)), {}, "holds 3 images"),
        (MappedPhotos(lambda hr: "a.png"), {}, r"holds 0 images, in \(str\)"),
        (MappedPhotos(lambda hr: hr[999]), {}, "Item 0 of train cannot be read: IndexError"),
        (MappedPhotos(lambda hr: (darken(hr), hr)), {"scale": 3}, "the LR image in item 0 of train is 40x36, but"),
        (MappedPhotos(lambda hr: (darken(hr)[..., ::-1], hr)), {}, "do not match their HR images"),
        (MappedPhotos(lambda hr: (darken(hr), hr)), {"degrade": "noise"}, "or read from train, not both"),
        (MappedPhotos(np.asarray), {"train_lr": "lr"}, "neither it nor train can be a dataset"),
        (TensorDataset(torch.zeros(0, 3, 8, 8)), {}, "from 1 to 1,000,000 items"),
        (DataLoader(PHOTOS), {}, r"got a DataLoader\. Pass its \.dataset"),
        (StreamedPhotos(), {}, "must be a map-style dataset, got a StreamedPhotos"),
        (iter(PHOTOS), {}, "with __len__ and __getitem__"),
        ([], {}, "It is empty"),
    ],
)
def test_invalid_dataset_is_rejected(dataset, settings, message):
    with pytest.raises(InputError, match=message):
        load_training_set(dataset, **settings)


def test_stored_dataset_must_be_passed_again(images):
    stored = json.loads(json.dumps(serialize_image_setting(parse_sources([images["val"], MappedPhotos(np.asarray)]))))
    with pytest.raises(InputError, match=r"train\[1\] was a MappedPhotos in Python"):
        load_training_set(stored)
