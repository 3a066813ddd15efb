import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pyvips
from helpers import make_photo, save_with_pillow
from PIL import Image, ImageOps
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

from sr_moo import InputError, evaluate, upscale
from sr_moo.data.dataset import load_images, load_inputs
from sr_moo.data.dataset_layout import find_pairs
from sr_moo.data.task import ImageTask
from sr_moo.images import downscale, psnr, read_rgb, upscale_bicubic
from sr_moo.utils.shared_memory import SharedBytes


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(("name", "image_count"), [("Set5", 5), ("Set14", 14)])
def test_downscale_matches_matlab(research_data, name, image_count, scale):
    pairs = find_pairs(research_data / name, scale)
    assert len(pairs) == image_count
    for pair in pairs:
        assert np.array_equal(downscale(read_rgb(pair.hr), scale), read_rgb(pair.lr))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_matches_pillow_except_at_the_border(scale):
    image = make_photo(0, 72, 96)[..., 1] // 2 + 64
    for actual in (downscale(image, scale), upscale_bicubic(image, scale)):
        expected = np.asarray(Image.fromarray(image.astype(np.float32)).resize(actual.shape[::-1], Image.BICUBIC))
        assert np.abs(actual - expected)[8:-8, 8:-8].max() < 1.2


def test_psnr_is_on_luma_without_the_border():
    image, ground_truth = make_photo(0), make_photo(1)
    lumas = [rgb2ycbcr(rgb)[3:-3, 3:-3, 0] for rgb in (image, ground_truth)]
    assert psnr(image, ground_truth, 3) == pytest.approx(peak_signal_noise_ratio(*lumas, data_range=255))


def test_every_mode_and_bit_depth_decodes_to_the_same_rgb(tmp_path):
    rgb = make_photo()
    gray = rgb[..., 1]
    palette = Image.fromarray(rgb).quantize(32)
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    rgb16 = pyvips.Image.new_from_array(rgb.astype(np.uint16) * 257, interpretation="rgb16")
    rgb16.write_to_file(tmp_path / "rgb16.png")
    for path, expected in {
        save_with_pillow(rgb, tmp_path / "upper [1].PNG"): rgb,
        save_with_pillow(rgb, tmp_path / "a.bmp"): rgb,
        save_with_pillow(rgb, tmp_path / "a.tif"): rgb,
        save_with_pillow(np.dstack([rgb, gray]), tmp_path / "alpha.png"): rgb,
        save_with_pillow(np.rot90(rgb), tmp_path / "rotated.png", exif=rotation_exif): rgb,
        save_with_pillow(Image.fromarray(rgb).convert("CMYK"), tmp_path / "cmyk.tif"): rgb,
        tmp_path / "rgb16.png": rgb,
        save_with_pillow(palette, tmp_path / "palette.png"): np.asarray(palette.convert("RGB")),
        save_with_pillow(gray, tmp_path / "gray.png"): np.dstack([gray] * 3),
        save_with_pillow(gray, tmp_path / "gray.bmp"): np.dstack([gray] * 3),
        save_with_pillow(gray.astype(np.uint16) * 257, tmp_path / "gray16.png"): np.dstack([gray] * 3),
        save_with_pillow(gray.astype(np.uint16) * 257, tmp_path / "gray16.tif"): np.dstack([gray] * 3),
    }.items():
        assert np.array_equal(read_rgb(path), expected), path.name


def test_pngsuite_and_a_rotated_photo_decode_as_in_pillow(research_data):
    for path in (research_data / "odd-files").glob("*g"):
        with Image.open(path) as image:
            expected = ImageOps.exif_transpose(image)
            expected = (
                Image.fromarray((np.asarray(expected) >> 8).astype(np.uint8)) if expected.mode == "I;16" else expected
            )
            assert np.abs(read_rgb(path) - np.asarray(expected.convert("RGBA"), int)[..., :3]).mean() < 0.6, path.name


def write_pairs(root, hr, lr, indices=range(3)):
    """Write pairs whose LR images have their lowest bit flipped, to identify them. LR names sort in another order."""
    for index in indices:
        name = ["a", "a1", "ab", "b", "c"][index]
        save_with_pillow(make_photo(index), root / hr.format(name))
        save_with_pillow(downscale(make_photo(index), 2) ^ 1, root / lr.format(name))


def list_uses_of_paired_lr(images):
    return [np.array_equal(lr, downscale(hr, 2) ^ 1) for lr, hr in images]


@pytest.mark.parametrize(
    ("hr", "lr", "hr_argument", "lr_argument"),
    [
        ("HR/{}.png", "LR_bicubic/X2/{}x2.png", ".", None),
        ("HR/{}.png", "LR_bicubic/X2/{}x2.png", "HR", None),
        ("hr/{}.png", "lr/{}.BMP", ".", None),
        ("set/HR/sub/{}_HR.png", "set/LR/x2/sub/{}_LR.png", ".", None),
        ("DIV2K_train_HR/{}.png", "DIV2K_train_LR_bicubic/X2/{}x2.png", "DIV2K_train_HR", None),
        ("D_train_HR/D_train_HR/{}.png", "D_train_LR_bicubic/D_train_LR_bicubic/X2/{}x2.png", ".", None),
        ("GTmod12/{}.png", "LRbicx2/{}.png", ".", None),
        ("GT/{}.png", "LR/{}.png", ".", None),
        ("Set5_HR/{}.png", "LR/{}.png", ".", None),
        ("HR/x2/{}.png", "LR/x2/{}.png", ".", None),
        ("image_SRF_2/{}_SRF_2_HR.png", "image_SRF_2/{}_SRF_2_LR.png", ".", None),
        ("sharp/{}.png", "blurry/{}_x2.png", "sharp", "blurry"),
        ("sharp/{}.png", "sharp/small/{}.png", "sharp", "sharp/small"),
    ],
)
def test_layouts_are_paired_by_name(tmp_path, images, hr, lr, hr_argument, lr_argument):
    write_pairs(tmp_path, hr, lr)
    train, _ = load_images(tmp_path / hr_argument, images["val"], 2, 16, lr_argument and tmp_path / lr_argument)
    assert list_uses_of_paired_lr(train) == [True] * 3


@pytest.mark.parametrize(
    ("hr", "other", "message"),
    [
        ("sharp/{}.png", "LR/{}.png", "looks like an LR image"),
        ("HR/{}.png", "results/{}.png", "unclear which are the HR images"),
        ("HR/{}.png", "LR_unknown/{}.png", "unclear whether"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, hr, other, message):
    write_pairs(tmp_path, hr, other)
    with pytest.raises(InputError, match=message):
        find_pairs(tmp_path, 2)
    assert [pair.lr for pair in find_pairs((tmp_path / hr).parent, 2)] == [None] * 3


def test_jpeg_with_missing_data_is_rejected_and_extraneous_bytes_are_ignored(tmp_path):
    valid_path = save_with_pillow(make_photo(0, 200, 200), tmp_path / "clean.jpg")
    content = valid_path.read_bytes()
    (tmp_path / "extraneous_bytes.jpg").write_bytes(content.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    assert np.array_equal(read_rgb(tmp_path / "extraneous_bytes.jpg"), read_rgb(valid_path))
    (tmp_path / "missing_data.jpg").write_bytes(content[:2000] + content[3000:])
    with pytest.raises(InputError, match="is corrupt"):
        read_rgb(tmp_path / "missing_data.jpg")


def test_div2k_layout_provides_its_validation_set(tmp_path):
    write_pairs(tmp_path, "DIV2K_train_HR/{}.png", "DIV2K_train_LR_bicubic/X2/{}x2.png")
    write_pairs(tmp_path, "DIV2K_valid_HR/{}.png", "DIV2K_valid_LR_bicubic/X2/{}x2.png", [3, 4])
    for val in (None, tmp_path):
        assert list(map(list_uses_of_paired_lr, load_images(tmp_path, val, 2, 16))) == [[True] * 3, [True] * 2]
    assert list(map(len, load_images(tmp_path, None, 3, 16))) == [3, 2]


def test_validation_split_skips_non_images_and_small_images(tmp_path, caplog):
    for index in range(4):
        save_with_pillow(make_photo(index), tmp_path / f"sub{index % 2}" / f"{index}.PNG")
        save_with_pillow(make_photo(index), tmp_path / f"copy{index}.png")
    save_with_pillow(make_photo(5, 20, 90), tmp_path / "thin.png")
    save_with_pillow(make_photo(5, 1, 1), tmp_path / "dot.png")
    for name in ("notes.txt", "Thumbs.db", "._0.png"):
        (tmp_path / name).write_text("not an image")
    with caplog.at_level(logging.WARNING):
        train, val = load_images(tmp_path, None, 2, 16)
    assert (len(train), len(val)) == (6, 2)
    assert "Skipped 2 training image" in caplog.text and "holding out 2 of the 10" in caplog.text


def test_fingerprint_is_independent_of_file_paths(tmp_path, images):
    for index in range(4):
        save_with_pillow(make_photo(index), tmp_path / f"{9 - index}.bmp")
    fingerprint = load_images(tmp_path, images["val"], 2, 16)[0].fingerprint
    assert fingerprint == load_images(images["train"], images["val"], 2, 16)[0].fingerprint
    save_with_pillow(make_photo(7), tmp_path / "9.bmp")
    assert fingerprint != load_images(tmp_path, images["val"], 2, 16)[0].fingerprint


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (lambda root: truncate_file(root / "HR/a1.png"), r"a1\.png is corrupt"),
        (lambda root: (root / "HR/a1.png").write_bytes(b""), r"a1\.png is corrupt"),
        (lambda root: (root / "LR/a1.png").unlink(), r"a1\.png has no paired image"),
        (lambda root: (root / "HR/a1.png").unlink(), r"a1\.png has no HR image"),
        (lambda root: save_with_pillow(make_photo(), root / "LR/a1.png"), r"a1\.png is 80x72, .* must be 40x36"),
        (lambda root: write_pairs(root, "HR/{}.png", "LR/{}.png", [4]), r"4\.png is the same as the training .*c\.png"),
        (
            lambda root: save_with_pillow(make_photo(3), root / "HR/a1.png"),
            r"LR/a1\.png shows a different scene than.*HR/a1\.png",
        ),
        (lambda root: [shutil.rmtree(root / name) for name in ("HR", "LR")], "contains no images"),
        (shutil.rmtree, "is not a directory"),
    ],
)
def test_invalid_dataset_error_names_the_file(tmp_path, images, corrupt_dataset, message):
    write_pairs(tmp_path, "HR/{}.png", "LR/{}.png")
    corrupt_dataset(tmp_path)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path, images["val"], 2, 16)


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "tif", "webp"])
def test_truncated_files_of_any_format_are_rejected(tmp_path, suffix):
    path = save_with_pillow(make_photo(), tmp_path / f"a.{suffix}")
    truncate_file(path)
    with pytest.raises(InputError, match="is corrupt"):
        read_rgb(path)


def test_shared_memory_is_removed_after_its_process_dies_and_kept_while_in_use():
    live_buffer = SharedBytes()
    program = "import os, sr_moo.utils.shared_memory as s; b = s.SharedBytes(); print(b.path, flush=True); os._exit(9)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    orphaned_path = Path(process.stdout.strip())
    assert orphaned_path.name == live_buffer.path.name
    released_path = SharedBytes().path
    assert live_buffer.path.exists()
    assert not orphaned_path.exists()
    assert not released_path.exists()


@pytest.mark.parametrize(("channels", "layer_count"), [(3, 1), (1, 3)])
def test_inputs_without_hr_images_are_stored_once_at_their_original_size(tmp_path, channels, layer_count):
    inputs = {
        save_with_pillow(make_photo(2 * index, 17, 19), tmp_path / f"nested/{index}.png"): index for index in range(4)
    }
    save_with_pillow(make_photo(9, 15, 19), tmp_path / "smaller-than-a-patch.png")
    save_with_pillow(make_photo(11, 17, 19), tmp_path / ".val/0.png")
    train, val = load_inputs(tmp_path, tmp_path / ".val", 4, 16, channels=channels, degrade="jpeg")
    assert (len(train), len(val)) == (4 * layer_count, layer_count)
    assert train.task == val.task == ImageTask(4, channels, "jpeg")
    assert all(image.lr == image.hr and image.lr_digest == image.hr_digest for image in train.images)
    assert train.pixels.path.stat().st_size == (5 * 17 + 15) * 19 * 3
    for path, index in inputs.items():
        planes = [lr for image, (lr, _) in zip(train.images, train, strict=True) if image.path == path]
        assert np.array_equal(np.dstack(planes), make_photo(2 * index, 17, 19))


def test_inputs_are_split_and_checked_as_hr_images_are(tmp_path):
    for index in range(4):
        save_with_pillow(make_photo(2 * index)[..., 1].astype(np.uint16) * 16, tmp_path / f"{index}.png")
    train, val = load_inputs(tmp_path, None, 3, 16)
    assert (len(train), train.task.peak) == (3, 4095)
    assert [image.path for image in val.images] == [
        image.path for image in load_images(tmp_path, None, 3, 16)[1].images
    ]
    with pytest.raises(InputError, match="is the same as the training image"):
        load_inputs(tmp_path, tmp_path, 3, 16)
    with pytest.raises(InputError, match=r"smaller than one patch \(100x100"):
        load_inputs(tmp_path, None, 3, 100)


@pytest.mark.parametrize(("source_name", "output_name"), [("photos", "large"), ("HR", "x2"), ("photos", "HR")])
def test_outputs_of_upscale_are_never_hr_images(tmp_path, images, source_name, output_name):
    source = shutil.copytree(images["train"], tmp_path / source_name)
    outputs = upscale("swift", source, source / output_name).outputs
    (source / "link.png").symlink_to(outputs[0])
    expected = load_images(images["train"], images["val"], 2, 16)[0].fingerprint
    assert load_images(source, images["val"], 2, 16)[0].fingerprint == expected
    assert evaluate("bicubic", source).datasets[0].by_image == evaluate("bicubic", images["train"]).datasets[0].by_image
    with pytest.raises(InputError, match="is an output of sr-moo upscale"):
        load_images(source / output_name, images["val"], 2, 16)
    save_with_pillow(make_photo(9), outputs[0])  # no longer an output, and neither is the link to it
    assert len(find_pairs(source / output_name, 2)) == 1


def test_outputs_of_upscale_are_read_where_they_are_named_as_outputs_or_inputs(tmp_path, images):
    for index in range(4):
        save_with_pillow(downscale(make_photo(index), 2), tmp_path / f"{index}.png")
    output_directory = tmp_path / "large"
    upscale("swift", tmp_path, output_directory)
    expected = evaluate("swift", images["train"]).datasets[0].psnr
    assert evaluate(output_directory, images["train"], scale=2).datasets[0].psnr == expected
    assert evaluate("swift", images["train"], lr=tmp_path).datasets[0].psnr == expected
    assert len(find_pairs(images["train"], 1, output_directory)) == 4
    for directory, shape in ((tmp_path, (36, 40, 3)), (output_directory, (72, 80, 3))):
        assert [lr.shape for lr, _ in load_inputs(directory, images["val"], 2, 16)[0]] == [shape] * 4
