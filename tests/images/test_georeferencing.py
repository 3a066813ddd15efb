"""Georeferencing of upscaled images, which must cover the same ground area as their inputs."""

from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from helpers import make_photo, save_with_pillow

import sr_moo
from sr_moo import InputError

WORLD_FILE = "10\n2\n3\n-20\n1000\n5000\n"


def write_geotiff(path, tags, raster_type=1, pixels=None):
    keys = (1, 1, 0, 3, 1025, 0, 1, raster_type, 1026, 34737, 7, 0, 3072, 0, 1, 32633)
    extratags = [(34735, "H", len(keys), keys), (34737, "s", 0, " UTM33|")]
    extratags += [(code, "s" if isinstance(value, str) else "d", len(value), value) for code, value in tags.items()]
    tifffile.imwrite(path, make_photo(0, 16, 24) if pixels is None else pixels, extratags=extratags)
    return path


def compute_corner_coordinates(path):
    """Return the model coordinates of the outer corners of the image at `path`, by the GeoTIFF specification."""
    with tifffile.TiffFile(path) as file:
        metadata = file.geotiff_metadata
        height, width = file.pages.first.shape[:2]
    corners = np.array([[0, 0], [width, 0], [0, height]]) - (0.5 if metadata["GTRasterTypeGeoKey"] == 2 else 0)
    if "ModelTransformation" in metadata:
        matrix = np.array(metadata["ModelTransformation"])
        return corners @ matrix[:2, :2].T + matrix[:2, 3]
    points = np.reshape(metadata["ModelTiepoint"], (-1, 6))
    if len(points) == 1:
        return points[0, 3:5] + (corners - points[0, :2]) * metadata["ModelPixelScale"][:2] * [1, -1]
    return np.c_[corners, np.ones(3)] @ np.linalg.solve(np.c_[points[:, :2], np.ones(3)], points[:, 3:5])


@pytest.mark.parametrize("raster_type", [1, 2], ids=["PixelIsArea", "PixelIsPoint"])
@pytest.mark.parametrize(
    "tags",
    [
        {33550: (10, 20, 0), 33922: (3, 5, 0, 5e5, 4e6, 0)},
        {34264: (10, 3, 0, 5e5, 2, -20, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1)},
        {33922: (0, 0, 0, 100, 900, 0, 20, 2, 0, 300, 880, 0, 4, 15, 0, 150, 700, 0)},
    ],
    ids=["pixel scale", "matrix", "tie points"],
)
def test_geotiff_corners_do_not_move(tmp_path, tags, raster_type):
    source = write_geotiff(tmp_path / "a.tif", tags, raster_type)
    sr_moo.upscale("swift", source, tmp_path / "b.tif", scale=4)
    assert compute_corner_coordinates(tmp_path / "b.tif") == pytest.approx(compute_corner_coordinates(source), abs=1e-6)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert file.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
    assert b" UTM33|\0" in (tmp_path / "b.tif").read_bytes()
    with pytest.raises(InputError, match=r"georeferencing\. Write a \.tif file"):
        sr_moo.upscale("swift", source, tmp_path / "b.png")


def test_rpcs_are_rescaled_and_statistics_removed(tmp_path):
    items = '<Item name="SCALE" role="scale">2</Item><Item name="STATISTICS_MEAN">9</Item>'
    tags = {50844: tuple(range(92)), 42112: f"<GDALMetadata>{items}</GDALMetadata>"}
    sr_moo.upscale("swift", write_geotiff(tmp_path / "a.tif", tags), tmp_path / "b.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        coefficients, metadata = (file.pages.first.tags[code].value for code in tags)
    assert list(coefficients) == [0, 1, 4.5, 6.5, 4, 5, 6, 14, 16, *range(9, 92)]
    assert "SCALE" in metadata and "STATISTICS" not in metadata


def test_no_data_keeps_its_area_and_does_not_affect_valid_pixels(tmp_path):
    is_missing = np.tri(16, 24, dtype=bool)
    outputs = []
    for no_data in (0, 65535):
        pixels = np.where(is_missing, no_data, np.where(np.arange(24) % 6 < 3, 4000, 1)).astype(np.uint16)
        source = write_geotiff(tmp_path / f"{no_data}.tif", {42113: str(no_data)}, pixels=pixels)
        with tifffile.TiffFile(sr_moo.upscale("swift", source, tmp_path / "out").outputs[0]) as file:
            assert file.pages.first.nodata == no_data
            output = file.asarray()
        assert np.array_equal(output == no_data, is_missing.repeat(2, 0).repeat(2, 1))
        outputs.append(output[output != no_data].astype(int))
    assert np.abs(outputs[0] - outputs[1]).max() == 1


@pytest.mark.parametrize(("name", "expected"), [("a.JGW", "a.pgw"), ("a.jpgw", "a.pngw"), ("a.wld", "a.wld")])
def test_sidecars_are_rescaled_and_renamed_with_their_image(tmp_path, name, expected):
    source = save_with_pillow(make_photo(0, 8, 8), tmp_path / "in/a.jpg").parent
    (source / name).write_text(WORLD_FILE)
    (source / "a.prj").write_text("PROJCS[]")
    (source / "a.jpg.aux.xml").write_text(
        "<PAMDataset><GeoTransform>993.5, 10, 3, 5009, 2, -20</GeoTransform>"
        '<GCPList><GCP Pixel="3" Line="4" X="1" Y="2"/></GCPList></PAMDataset>'
    )
    assert not sr_moo.upscale("swift", source, tmp_path / "out", format="png").failed
    assert np.loadtxt(tmp_path / "out" / expected).tolist() == [5, 1, 1.5, -10, 996.75, 5004.5]
    assert (tmp_path / "out/a.prj").read_text() == "PROJCS[]"
    root = ElementTree.parse(tmp_path / "out/a.png.aux.xml")
    assert root.findtext("GeoTransform") == "993.5, 5.0, 1.5, 5009.0, 1.0, -10.0"
    assert root.find(".//GCP").attrib == {"Pixel": "6.0", "Line": "8.0", "X": "1", "Y": "2"}


def test_sidecar_never_overwrites_an_input_and_needs_overwrite_for_other_files(tmp_path):
    source = save_with_pillow(make_photo(0, 8, 8), tmp_path / "a.jpg")
    for name in ("a.wld", "b.wld"):
        (tmp_path / name).write_text(WORLD_FILE)
    with pytest.raises(InputError, match=r"a\.wld is an input"):
        sr_moo.upscale("swift", source, tmp_path / "a.png", overwrite=True)
    with pytest.raises(InputError, match=r"b\.wld exists already"):
        sr_moo.upscale("swift", source, tmp_path / "b.png")
    assert not list(tmp_path.glob("*.png"))
    assert {path.read_text() for path in tmp_path.glob("*.wld")} == {WORLD_FILE}


def test_unsupported_georeferencing_fails_only_its_file(tmp_path):
    for stem in ("short", "rpc", "plain"):
        save_with_pillow(make_photo(0, 8, 8), tmp_path / f"{stem}.tif")
    tifffile.imwrite(tmp_path / "rotated.tif", make_photo(0, 8, 8), extratags=[(274, "H", 1, 6)])
    for name, content in (("short.tfw", "10 0"), ("rpc.RPB", ""), ("rotated.tfw", WORLD_FILE)):
        (tmp_path / name).write_text(content)
    result = sr_moo.upscale("swift", tmp_path, tmp_path / "out")
    assert [path.stem for path in result.written] == ["plain"]
    for stem, cause in (("short", "has 2 numbers"), ("rpc", "rpc.RPB"), ("rotated", "orientation tag")):
        assert cause in result.failed[tmp_path / f"{stem}.tif"]
