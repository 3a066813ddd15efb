"""The containers of PNG, WebP and JPEG files, for the metadata and the frames that their encoders do not write."""

import struct
import zlib
from collections.abc import Iterator

from sr_moo.images.exif import EXIF_PREFIX

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER_END = 33
_APP0, _APP1, _APP2, _START_OF_SCAN = 0xE0, 0xE1, 0xE2, 0xDA

type Chunks = Iterator[tuple[bytes, bytes]]


def encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def split_png_chunks(encoded: bytes) -> Chunks:
    """Yield the type and the data of each chunk of the PNG file `encoded`."""
    offset = len(PNG_SIGNATURE)
    while offset < len(encoded):
        length, chunk_type = struct.unpack_from(">I4s", encoded, offset)
        yield chunk_type, encoded[offset + 8 : offset + 8 + length]
        offset += length + 12


def encode_riff_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return chunk_type + len(data).to_bytes(4, "little") + data + bytes(len(data) % 2)


def split_webp_chunks(encoded: bytes) -> Chunks:
    """Yield the type and the data of each chunk of the WebP file `encoded`."""
    offset = 12
    while offset < len(encoded):
        chunk_type, length = struct.unpack_from("<4sI", encoded, offset)
        yield chunk_type, encoded[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2


def pack_uint24(*values: int) -> bytes:
    """Return `values` as little-endian 24-bit integers, which WebP uses."""
    return b"".join(value.to_bytes(3, "little") for value in values)


def insert_jpeg_segments(encoded: bytes, payloads: list[bytes]) -> list[bytes | memoryview]:
    """Return the parts of the JPEG file `encoded` with `payloads` as APP1 segments. EXIF replaces that of the file."""
    has_new_exif = any(payload.startswith(EXIF_PREFIX) for payload in payloads)
    leading_segments: list[bytes] = []
    other_segments: list[bytes] = []
    offset = 2
    while encoded[offset + 1] != _START_OF_SCAN:
        segment = encoded[offset : offset + 2 + int.from_bytes(encoded[offset + 2 : offset + 4])]
        offset += len(segment)
        if segment[1] not in (_APP0, _APP1):
            other_segments.append(segment)
        elif not (has_new_exif and segment.startswith(EXIF_PREFIX, 4)):
            leading_segments.append(segment)
    new_segments = [bytes([0xFF, _APP1]) + (len(payload) + 2).to_bytes(2) + payload for payload in payloads]
    segments = [encoded[:2], *leading_segments, *new_segments, *other_segments]
    added_bytes = sum(map(len, segments)) - offset
    return [*(_update_primary_size(segment, added_bytes) for segment in segments), memoryview(encoded)[offset:]]


def _update_primary_size(segment: bytes, added_bytes: int) -> bytes:
    """Add `added_bytes` to the size of the first image, if `segment` is the multi-picture index of a gain map."""
    if segment[1] != _APP2 or not segment.startswith(b"MPF\0MM", 4):
        return segment
    entries_tag_offset = segment.index(b"\xb0\x02\x00\x07")
    size_offset = 12 + int.from_bytes(segment[entries_tag_offset + 8 : entries_tag_offset + 12])
    size = int.from_bytes(segment[size_offset : size_offset + 4]) + added_bytes
    return segment[:size_offset] + size.to_bytes(4) + segment[size_offset + 4 :]
