"""EXIF data as a tree of raw TIFF entries. Unlike Pillow and libexif, this keeps each entry's type and bytes."""

import mmap
import struct
from collections.abc import Buffer
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from PIL.ExifTags import IFD, Base

EXIF_PREFIX = b"Exif\0\0"
SHORT, LONG, RATIONAL = 3, 4, 5
_ITEM_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8, 129: 1}
_CHILD_TAGS = {None: (IFD.Exif, IFD.GPSInfo), IFD.Exif: (IFD.Interop,)}
_HEADER_SIZE = 8
_MAX_ENTRY_COUNT = 4096
_MAX_DIRECTORY_BYTES = 2**26
_MAX_MAKER_NOTE_OFFSET = 2**14


class Entry(NamedTuple):
    """A TIFF entry of `item_count` items of the field type `type`, whose `data` is in the file's byte order."""

    type: int
    item_count: int
    data: bytes


type Directory = dict[int, Entry | Directory]


@dataclass
class Exif:
    """The main image file directory (IFD) `root`, with its Exif, GPS and interoperability IFDs nested in it.

    `byte_order` is "<" or ">". A maker note may hold absolute offsets, so it is written at `maker_note_offset` again.
    """

    root: Directory
    byte_order: str = "<"
    has_thumbnail: bool = False
    maker_note_offset: int = 0

    def get_child(self, tag: int) -> Directory:
        """Return the IFD `tag` of `root`, or an empty one that is not attached to it."""
        child = self.root.get(tag)
        return child if isinstance(child, dict) else {}

    def decode_numbers(self, entry: Entry | Directory | None) -> list[float]:
        """Return the values of `entry`, or none unless it is SHORT, LONG or RATIONAL."""
        if not isinstance(entry, Entry) or entry.type not in (SHORT, LONG, RATIONAL):
            return []
        item_format = self.byte_order + {SHORT: "H", LONG: "I", RATIONAL: "II"}[entry.type]
        items = struct.iter_unpack(item_format, entry.data)
        return [item[0] / max(item[1], 1) if entry.type == RATIONAL else item[0] for item in items]

    def encode_numbers(self, field_type: int, *values: float) -> Entry:
        """Return an entry of `values`, whose `field_type` is SHORT, LONG or RATIONAL."""
        if field_type == RATIONAL:
            fractions = [Fraction(value).limit_denominator(max(int(2**31 / (value + 1)), 1)) for value in values]
            integers = [integer for fraction in fractions for integer in fraction.as_integer_ratio()]
        else:
            integers = [round(value) for value in values]
        item_format = "H" if field_type == SHORT else "I"
        return Entry(field_type, len(values), struct.pack(f"{self.byte_order}{len(integers)}{item_format}", *integers))

    def serialize(self, thumbnail: bytes | None = None) -> bytes:
        """Return the TIFF structure, without `EXIF_PREFIX`, and with the JPEG file `thumbnail` if it is given."""
        output = bytearray(b"II*\0" if self.byte_order == "<" else b"MM\0*") + bytes(4)
        maker_note = self.get_child(IFD.Exif).get(Base.MakerNote)
        data_offsets = {}
        if isinstance(maker_note, Entry) and _HEADER_SIZE <= self.maker_note_offset <= _MAX_MAKER_NOTE_OFFSET:
            data_offsets[maker_note] = self.maker_note_offset
            output = output.ljust(self.maker_note_offset, b"\0") + maker_note.data
        thumbnail_directory_offset = 0
        if thumbnail:
            thumbnail_directory: Directory = {
                Base.Compression: self.encode_numbers(SHORT, 6),
                Base.XResolution: self.encode_numbers(RATIONAL, 72),
                Base.YResolution: self.encode_numbers(RATIONAL, 72),
                Base.ResolutionUnit: self.encode_numbers(SHORT, 2),
                Base.JpegIFOffset: self.encode_numbers(LONG, _append_aligned(output, thumbnail)),
                Base.JpegIFByteCount: self.encode_numbers(LONG, len(thumbnail)),
            }
            thumbnail_directory_offset = self.append_directory(output, thumbnail_directory, {})
        root_offset = self.append_directory(output, self.root, data_offsets, next_offset=thumbnail_directory_offset)
        struct.pack_into(f"{self.byte_order}I", output, 4, root_offset)
        return bytes(output)

    def append_directory(
        self,
        output: bytearray,
        directory: Directory,
        data_offsets: dict[Entry, int],
        base_offset: int = 0,
        next_offset: int = 0,
    ) -> int:
        """Append `directory` to `output`, which starts at the even `base_offset` of its file, and return its offset.

        `data_offsets` locates the data that the file has already. `next_offset` is that of the following IFD.
        """
        order = self.byte_order
        table = struct.pack(f"{order}H", len(directory))
        for tag, entry in sorted(directory.items()):
            if isinstance(entry, dict):
                entry = self.encode_numbers(LONG, self.append_directory(output, entry, data_offsets, base_offset))
            value = entry.data
            if len(value) > 4:
                offset = data_offsets.get(entry) or base_offset + _append_aligned(output, value)
                value = struct.pack(f"{order}I", offset)
            table += struct.pack(f"{order}HHI4s", tag, entry.type, entry.item_count, value)
        return base_offset + _append_aligned(output, table + struct.pack(f"{order}I", next_offset))


def _append_aligned(output: bytearray, data: bytes) -> int:
    """Append `data` to `output` at an even offset, and return that offset."""
    output += bytes(len(output) % 2) + data
    return len(output) - len(data)


def parse_tiff_structure(data: Buffer, root_offset: int | None = None) -> Exif:
    """Parse the IFD at `root_offset`, by default the first, of the TIFF or BigTIFF `data`. Raise `ValueError`."""
    with memoryview(data) as view:
        try:
            return _Parser(view).parse(root_offset)
        except (struct.error, KeyError, OverflowError) as error:
            raise ValueError("its TIFF structure is malformed") from error


def read_tiff_structure(path: Path, root_offset: int | None = None) -> Exif:
    """Parse the IFD at `root_offset` of the TIFF file `path`, without reading its pixels."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_tiff_structure(data, root_offset)


class _Parser:
    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._exif = Exif({}, {b"II": "<", b"MM": ">"}[bytes(view[:2])])
        is_big_tiff = self._unpack("H", 2) == 43
        self._count_format, self._offset_format, self._offset_size = ("Q", "Q", 8) if is_big_tiff else ("H", "I", 4)

    def parse(self, root_offset: int | None) -> Exif:
        root_offset = root_offset or self._unpack(self._offset_format, self._offset_size)
        self._exif.root = self._parse_directory(root_offset, None)
        next_pointer = self._get_entry_offsets(root_offset).stop
        self._exif.has_thumbnail = any(self._view[next_pointer : next_pointer + self._offset_size])
        return self._exif

    def _unpack(self, item_format: str, offset: int) -> int:
        return struct.unpack_from(self._exif.byte_order + item_format, self._view, offset)[0]

    def _get_entry_offsets(self, directory_offset: int) -> range:
        entry_count = min(self._unpack(self._count_format, directory_offset), _MAX_ENTRY_COUNT)
        start, entry_size = directory_offset + struct.calcsize(self._count_format), 4 + 2 * self._offset_size
        return range(start, start + entry_count * entry_size, entry_size)

    def _parse_directory(self, directory_offset: int, directory_tag: IFD | None) -> Directory:
        """Parse an IFD. Like other readers, skip an entry of an unknown type, or whose data is out of bounds."""
        directory: Directory = {}
        remaining_bytes = _MAX_DIRECTORY_BYTES
        for entry_offset in self._get_entry_offsets(directory_offset):
            tag, field_type = self._unpack("H", entry_offset), self._unpack("H", entry_offset + 2)
            item_count = self._unpack(self._offset_format, entry_offset + 4)
            size = item_count * _ITEM_SIZES.get(field_type, 0)
            data_offset = entry_offset + 4 + self._offset_size
            if tag in _CHILD_TAGS.get(directory_tag, ()):
                child_offset = self._unpack("Q" if size == 8 else "I", data_offset)
                if tag not in directory and 0 < child_offset < len(self._view):
                    directory[tag] = self._parse_directory(child_offset, IFD(tag))
                continue
            if size > self._offset_size:
                data_offset = self._unpack(self._offset_format, data_offset)
            if 0 < size <= min(len(self._view) - data_offset, remaining_bytes):
                remaining_bytes -= size
                directory[tag] = Entry(field_type, item_count, bytes(self._view[data_offset : data_offset + size]))
                if tag == Base.MakerNote:
                    self._exif.maker_note_offset = data_offset
        return directory
