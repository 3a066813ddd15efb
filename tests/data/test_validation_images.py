"""The validation split, the checks of LR-HR pairs, and the selection of validation crops."""

import numpy as np
import pytest
from helpers import make_photo, save_with_pillow
from PIL import Image

from sr_moo import InputError, evaluate
from sr_moo.data.alignment import find_mismatch
from sr_moo.data.dataset import load_images
from sr_moo.data.dataset_layout import Pair
from sr_moo.data.degradation import Degradation
from sr_moo.data.pairs import read_examples, validate_pairs
from sr_moo.data.task import ImageTask
from sr_moo.evaluation.objectives import SSIM
from sr_moo.images import downscale, psnr, upscale_bicubic
from sr_moo.inference.whole_image_scorer import score_outputs
from sr_moo.training.recipes import SEARCH_RECIPES
from sr_moo.training.validation import ValidationCrops, get_score_settings

create_rng = np.random.default_rng
PHOTOS = [make_photo(index, 128, 128) for index in (0, 2, 14)]
WHITE = np.full((128, 128, 3), 255, np.uint8)
RAMP = np.broadcast_to(np.arange(60, 188, dtype=np.uint8), (128, 128))


def save_images(arrays, directory):
    for index, image in enumerate(arrays):
        save_with_pillow(image, directory / f"{index}.png")
    return directory


@pytest.fixture
def build_crops(images, tmp_path_factory):
    def build_crops(arrays, scale=2, **task):
        train, val = load_images(images["train"], save_images(arrays, tmp_path_factory.mktemp("val")), scale, 8, **task)
        crops = ValidationCrops(val, 6, SSIM)
        return crops, get_score_settings(train, crops, SEARCH_RECIPES["fast"])

    return build_crops


def make_partly_transparent(image, background, columns=64):
    pixels = np.dstack([image, WHITE[..., 0]])
    pixels[:, columns:, :3], pixels[:, columns:, 3] = background[:, columns:], 0
    return pixels


@pytest.mark.parametrize("task", [{}, {"scale": 1, "degrade": "noise"}])
@pytest.mark.parametrize(
    ("unusable_image", "cause"),
    [
        (WHITE, "flat"),
        (RAMP, "flat"),
        (make_partly_transparent(make_photo(7, 128, 128), WHITE, 3), "flat"),
        (make_photo(9, 40, 40), "small"),
    ],
)
def test_flat_or_small_image_is_excluded_from_the_score_and_recorded(build_crops, unusable_image, cause, task):
    (reference_crops, reference_settings), (crops, settings) = (
        build_crops(PHOTOS, **task),
        build_crops([*PHOTOS, unusable_image], **task),
    )
    assert crops.bicubic == reference_crops.bicubic and crops.lr.shape == (6, 48, 48, 3)
    assert (
        settings["validation crops"] == f"1 {cause} image(s) left out" and "validation crops" not in reference_settings
    )


def test_sparse_and_low_contrast_images_are_retained_and_an_all_flat_set_is_rejected(build_crops):
    sparse = np.zeros((400, 400, 3), np.uint8)
    sparse[150:250, 150:250] = make_photo(3, 100, 100)
    assert build_crops([sparse])[0].bicubic["psnr"] < 50
    low_contrast = [photo[..., 1].astype(np.uint16) * 8 + 30_000 for photo in PHOTOS]
    assert build_crops(low_contrast)[0].adjustments is None
    with pytest.raises(InputError, match=r"\.png is flat"):
        build_crops([WHITE, WHITE // 2])


def test_transparent_pixels_are_not_scored(build_crops, tmp_path):
    arrays = [
        make_partly_transparent(PHOTOS[0], background)
        for background in (0 * WHITE, create_rng(0).integers(256, size=WHITE.shape))
    ]
    assert build_crops(arrays[:1])[0].bicubic == build_crops(arrays[1:])[0].bicubic
    scores = []
    for path in save_images(arrays, tmp_path).iterdir():
        (example,) = read_examples(Pair(path), ImageTask())
        output = upscale_bicubic(example.lr, 2)
        scores.append(score_outputs([output], [example], 2))
    assert scores[0] == scores[1]
    assert scores[0][0] == pytest.approx(psnr(output[:, :66], example.hr[:, :66], 2))


@pytest.mark.parametrize(
    "save_copy",
    [
        lambda image, path: save_with_pillow(image, path.with_suffix(".jpg"), quality=40),
        lambda image, path: save_with_pillow(Image.fromarray(image).resize((70, 70)), path),
        lambda image, path: save_with_pillow(np.rot90(image[::-1]), path),
        lambda image, path: save_with_pillow(image // 2, path),
    ],
)
def test_validation_split_keeps_near_duplicates_together(tmp_path, save_copy):
    for index in range(5):
        image = make_photo(2 * index, 96, 96)
        save_with_pillow(image, tmp_path / f"{index}.png")
        save_copy(image, tmp_path / f"{index}-copy.png")
    names = [image.path.name for image in load_images(tmp_path, None, 2, 16)[1].images]
    assert len(names) == 2 and names[0][0] == names[1][0]


def test_validation_split_is_scale_invariant_and_avoids_flat_and_small_images(tmp_path):
    large_images = [make_photo(index, 131, 130) for index in range(0, 12, 2)]
    save_images(
        [
            *large_images,
            *(make_photo(index, 50, 50) for index in range(3)),
            *(WHITE // divisor for divisor in (1, 2, 3)),
        ],
        tmp_path,
    )
    splits = [load_images(tmp_path, None, scale, 16, degrade="noise")[1] for scale in (1, 2, 3, 4)]
    (validation_path,) = {image.path for split in splits for image in split.images}
    assert int(validation_path.stem) < len(large_images)


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_alignment_check_accepts_degraded_pairs_and_detects_shifts_and_other_scenes(scale):
    for index in (0, 7):
        wide = make_photo(index, 192, 216)
        hr = wide[:, :192]
        degraded = [
            Degradation.parse(text)(hr, scale, 255, create_rng(0))
            for text in ("photo", "blur=4", "noise=50", "jpeg=10")
        ]
        for lr in (
            *degraded,
            hr[::scale, ::scale],
            create_rng(0).poisson(downscale(hr, scale) / 20),
            downscale(hr, scale)[..., :1],
        ):
            assert find_mismatch(lr, hr, scale) is None
        for shift in (1, 4):
            words = find_mismatch(downscale(wide[:, shift * scale :][:, :192], scale), hr, scale).split()
            assert float(words[3]) == pytest.approx(shift * scale, abs=0.3) and words[6] == "left"
        for other in (make_photo(14, 192, 192), hr[::-1], 0 * hr):
            assert "a different scene" in find_mismatch(downscale(other, scale), hr, scale)
    noise = create_rng(0).integers(100, 140, (128 // scale, 128 // scale, 3))
    assert find_mismatch(noise, WHITE // 2, scale) is None


def test_all_mismatched_pairs_are_reported_in_one_error(tmp_path):
    save_images(PHOTOS, tmp_path / "HR")
    save_images([downscale(photo, 2) for photo in (PHOTOS[0], make_photo(2, 129, 128)[1:], PHOTOS[0])], tmp_path / "LR")
    pairs = [Pair(tmp_path / f"HR/{index}.png", tmp_path / f"LR/{index}.png") for index in range(3)]
    for load in (lambda: load_images(tmp_path, None, 2, 16), lambda: validate_pairs(pairs, ImageTask())):
        with pytest.raises(
            InputError, match=r"(?s)^2 LR .*1\.png is shifted .* 1\.0 up .*2\.png shows a different scene"
        ):
            load()


def save_pairs(directory, arrays, lr_type):
    """Save `arrays` under `directory`, with paired LR images of `lr_type` ("bicubic" or a degradation), if any."""
    save_images(arrays, directory / "HR")
    if lr_type == "bicubic":
        save_images([Image.fromarray(photo).resize((64, 64), Image.BICUBIC) for photo in arrays], directory / "LR")
    elif lr_type:
        save_images([Degradation.parse(lr_type)(photo, 2, 255, create_rng(0)) for photo in arrays], directory / "LR")
    return directory


@pytest.mark.parametrize(
    ("train_lr_type", "val_lr_type", "message"),
    [
        ("noise=2", None, r"The training LR images.*--val-lr"),
        ("blur=1", "bicubic", r"The training LR images.*--val-lr"),
        (None, "jpeg=90", r"The validation LR images.*--train-lr"),
        ("bicubic", "noise=2", r"The validation LR images.*--train-lr"),
    ],
)
def test_mixing_bicubic_and_non_bicubic_lr_sets_is_rejected(tmp_path, train_lr_type, val_lr_type, message):
    train, val = (
        save_pairs(tmp_path / "a", PHOTOS[:2], train_lr_type),
        save_pairs(tmp_path / "b", PHOTOS[2:], val_lr_type),
    )
    with pytest.raises(InputError, match=message):
        load_images(train, val, 2, 16)


@pytest.mark.parametrize(
    ("train_lr_type", "val_lr_type"), [("bicubic", None), (None, "bicubic"), ("noise=2", "noise=2")]
)
def test_consistent_lr_sets_are_accepted(tmp_path, train_lr_type, val_lr_type):
    train, val = (
        save_pairs(tmp_path / "a", PHOTOS[:2], train_lr_type),
        save_pairs(tmp_path / "b", PHOTOS[2:], val_lr_type),
    )
    assert list(map(len, load_images(train, val, 2, 16))) == [2, 1]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda image: 255 - image, "inverted values"),
        (lambda image: (255 * (1 - image / 255) ** 2).astype(np.uint8), "inverted values"),
        (lambda image: image[..., ::-1] // 2, "channel order BGR"),
        (lambda image: image[..., [1, 2, 0]], "channel order GBR"),
    ],
)
def test_paired_lr_with_inverted_values_or_permuted_channels_is_rejected(tmp_path, convert, message):
    save_images(PHOTOS, tmp_path / "HR")
    save_images([convert(downscale(photo, 2)) for photo in PHOTOS], tmp_path / "LR")
    for load in (lambda: load_images(tmp_path, None, 2, 16), lambda: evaluate("bicubic", tmp_path)):
        with pytest.raises(InputError, match=rf"(?s)^3 LR .*{message}"):
            load()


def test_bgr_outputs_are_rejected_and_a_white_balance_change_is_accepted(tmp_path):
    outputs = save_images([photo[..., ::-1] for photo in PHOTOS], tmp_path / "outputs")
    with pytest.raises(InputError, match="channel order BGR"):
        evaluate(outputs, save_images(PHOTOS, tmp_path / "ground_truth"), scale=2)
    for gains in ([0.5, 1, 0.6], [0.7, 0.85, 1], [1, 0.85, 0.7]):
        assert [find_mismatch(downscale(photo, 2) * gains, photo, 2) for photo in PHOTOS] == [None] * 3


@pytest.mark.parametrize(
    "save_copy",
    [
        lambda image, path: save_with_pillow(image, path.with_suffix(".jpg"), quality=60),
        lambda image, path: save_with_pillow(Image.fromarray(image).resize((75, 75)), path),
        lambda image, path: save_with_pillow(np.rot90(image[::-1]), path),
        lambda image, path: save_with_pillow(np.rot90(image) // 2, path),
        lambda image, path: save_with_pillow(Image.fromarray(image).convert("L"), path),
    ],
)
def test_near_duplicate_of_a_training_image_is_rejected_for_validation(tmp_path, save_copy):
    save_copy(PHOTOS[1], tmp_path / "val/copy.png")
    with pytest.raises(InputError, match=r"copy\.\w+ is a near duplicate of the training image .*1\.png"):
        load_images(save_images(PHOTOS, tmp_path / "train"), tmp_path / "val", 3, 16)


def test_distinct_frames_of_one_scene_are_not_duplicates(tmp_path):
    frames = [make_photo(0, 256, 256) for _ in range(6)]
    for index, frame in enumerate(frames):
        frame[100:112, 30 * index : 30 * index + 12] = make_photo(7, 12, 12)
    train, val = save_images(frames[:5], tmp_path / "train"), save_images(frames[5:], tmp_path / "val")
    assert list(map(len, load_images(train, val, 2, 16))) == [5, 1]
    save_with_pillow(frames[4], val / "copy.jpg", quality=90)
    with pytest.raises(InputError, match=r"copy\.jpg is a near duplicate of the training image .*4\.png"):
        load_images(train, val, 2, 16)


def test_research_datasets_share_no_near_duplicate(research_data):
    assert list(map(len, load_images(research_data / "train", research_data / "val", 2, 16))) == [111, 20]
