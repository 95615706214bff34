"""Lays out a zip archive in the format of `torch.save`, with gaps into which other ranks write their tensors.

`zipfile` cannot leave such gaps, so the headers are built here.
"""

import struct
import zlib
from dataclasses import dataclass

ROOT = "archive/"  # torch wants all entries in one folder
PAGE = 4096
_HEADER = struct.Struct("<4s5H3I2H")
_HEADER_EXTRA = struct.Struct("<2H2Q2sH")  # the sizes in 64 bits, and the head of the padding
_LISTING = struct.Struct("<4s6H3I5H2I")
_LISTING_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")  # in 64 bits, its locator, and in 32 bits
_ZIP64, _IN_EXTRA = 45, 0xFFFFFFFF  # always, so that small files take the same way as those over 4 GB
_STORED = (_ZIP64, 0, 0, 0, 0x21)  # the version needed, no flags, no compression, and midnight of 1 January 1980


@dataclass
class ZipEntry:
    """One file in the zip archive: its name, position, size and checksum."""

    name: bytes
    header: int  # where its header begins
    start: int  # where its data begins
    size: int
    crc32: int = 0

    def header_bytes(self) -> bytes:
        extra = self.start - self.header - _HEADER.size - len(self.name)
        padding = extra - _HEADER_EXTRA.size
        head = _HEADER.pack(b"PK\3\4", *_STORED, self.crc32, _IN_EXTRA, _IN_EXTRA, len(self.name), extra)
        return head + self.name + _HEADER_EXTRA.pack(1, 16, self.size, self.size, b"FB", padding) + bytes(padding)

    def listing_bytes(self) -> bytes:
        sizes = _IN_EXTRA, _IN_EXTRA, len(self.name), _LISTING_EXTRA.size
        head = _LISTING.pack(b"PK\1\2", _ZIP64, *_STORED, self.crc32, *sizes, 0, 0, 0, 0, _IN_EXTRA)
        return head + self.name + _LISTING_EXTRA.pack(1, 24, self.size, self.size, self.header)


class Archive:
    """The layout of a zip archive: which bytes go where. It writes nothing itself."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: list[ZipEntry] = []
        self._data: list[tuple[int, bytes]] = []

    def reserve(self, name: str, size: int) -> ZipEntry:
        """Add a zip entry whose data other ranks will write.

        Its checksum must be set before the headers are written.
        """
        path, alignment = (ROOT + name).encode(), PAGE if size >= 16 * PAGE else 64
        start = -(-(self.size + _HEADER.size + len(path) + _HEADER_EXTRA.size) // alignment) * alignment
        self._entries.append(entry := ZipEntry(path, self.size, start, size))
        self.size = start + size
        return entry

    def add(self, name: str, data: bytes) -> ZipEntry:
        entry = self.reserve(name, len(data))
        entry.crc32 = zlib.crc32(data)
        self._data.append((entry.start, data))
        return entry

    def writes(self) -> list[tuple[int, bytes]]:
        """The (offset, bytes) pairs to write for the whole archive, except the data that room was reserved for."""
        listing, count = b"".join(entry.listing_bytes() for entry in self._entries), len(self._entries)
        end = _END.pack(
            *(b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(listing), self.size),
            *(b"PK\6\7", 0, self.size + len(listing), 1),
            *(b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _IN_EXTRA, _IN_EXTRA, 0),
        )
        headers = [(entry.header, entry.header_bytes()) for entry in self._entries]
        return [*headers, *self._data, (self.size, listing + end)]
