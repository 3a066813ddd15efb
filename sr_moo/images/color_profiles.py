"""Conversion of PNG color chunks to an ICC profile, for the formats that have no such chunks."""

import struct

import numpy as np

# The x and y of the white point, red, green and blue, by their ITU-T H.273 code: sRGB, BT.2020 and Display P3.
_CHROMATICITIES = {
    1: (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
# The decoding exponent of an H.273 transfer function. None stands for the piecewise sRGB function.
_EXPONENTS = {4: 2.2, 5: 2.8, 8: 1.0, 13: None}
_HDR_TRANSFERS = 16, 18
_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


class UnsupportedColorSpaceError(ValueError):
    """A color space that no matrix ICC profile describes."""


def derive_profile(chunks: dict[bytes, bytes], profile: bytes | None, is_gray: bool) -> bytes | None:
    """Return the ICC profile that is equivalent to `chunks` and the embedded `profile`, or None for plain sRGB."""
    cicp = chunks[b"cICP"] if len(chunks.get(b"cICP", b"")) == 4 else None
    if profile is not None and not (cicp and cicp[1] in _HDR_TRANSFERS):
        return profile
    chromaticities, exponent = np.array(_CHROMATICITIES[1]), None
    if cicp:
        primaries, transfer, _, is_full_range = cicp
        if primaries not in _CHROMATICITIES or transfer not in _EXPONENTS or not is_full_range:
            raise UnsupportedColorSpaceError(f"color space (cICP primaries {primaries}, transfer {transfer})")
        chromaticities, exponent = np.array(_CHROMATICITIES[primaries]), _EXPONENTS[transfer]
    elif b"sRGB" not in chunks:
        if len(chunks.get(b"cHRM", b"")) == 32 and not is_gray:
            chromaticities = np.frombuffer(chunks[b"cHRM"], ">u4") / 1e5
        gamma = int.from_bytes(chunks.get(b"gAMA", b""))
        if gamma:
            exponent = 1e5 / gamma
    has_srgb_primaries = np.allclose(chromaticities, _CHROMATICITIES[1], atol=1e-3)
    # Encoders write a gamma of 1/2.2 to mean sRGB.
    if has_srgb_primaries and (exponent is None or abs(exponent - 2.2) < 0.03):
        return None
    try:
        with np.errstate(all="raise"):
            return _build_profile(chromaticities, exponent, is_gray)
    except (np.linalg.LinAlgError, FloatingPointError) as error:
        raise UnsupportedColorSpaceError(f"cHRM chromaticities {chromaticities.tolist()}") from error


def _build_profile(chromaticities: np.ndarray, exponent: float | None, is_gray: bool) -> bytes:
    """Serialize an ICC version 2 display profile."""
    levels = np.linspace(0, 1, 1024)
    if exponent is None:
        linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    else:
        with np.errstate(under="ignore"):
            linear = levels**exponent
    curve = struct.pack(">4s4xI", b"curv", len(levels)) + np.rint(linear * 65535).astype(">u2").tobytes()
    description = b"From PNG colour chunks\0\0"
    tags = {
        b"desc": struct.pack(">4s4xI", b"desc", len(description)) + description + bytes(80),
        b"cprt": b"text\0\0\0\0No copyright\0\0\0\0",
        b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(_D50),
    }
    if is_gray:
        tags[b"kTRC"] = curve
    else:
        for channel, colorant in zip((b"r", b"g", b"b"), _compute_colorants(chromaticities).T, strict=True):
            tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(colorant)
            tags[channel + b"TRC"] = curve
    table = struct.pack(">I", len(tags))
    offset = 132 + 12 * len(tags)
    for signature, data in tags.items():
        table += struct.pack(">4sII", signature, offset, len(data))
        offset += len(data)
    color_space = b"GRAY" if is_gray else b"RGB "
    header = struct.pack(">I4xI4s4s4s3H6x4s28x", offset, 0x02100000, b"mntr", color_space, b"XYZ ", 2000, 1, 1, b"acsp")
    return (header + _pack_fixed_point(_D50)).ljust(128, b"\0") + table + b"".join(tags.values())


def _compute_colorants(chromaticities: np.ndarray) -> np.ndarray:
    """Return the linear RGB to XYZ matrix of `chromaticities`, with Bradford chromatic adaptation to D50."""
    x, y = chromaticities.reshape(4, 2).T
    xyz = np.array([x, y, 1 - x - y])
    white, primaries = xyz[:, 0] / y[0], xyz[:, 1:]
    gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    return np.linalg.inv(_BRADFORD) @ gains @ _BRADFORD @ (primaries * np.linalg.solve(primaries, white))


def _pack_fixed_point(values: np.ndarray) -> bytes:
    return np.rint(values * 65536).astype(">i4").tobytes()
