"""Compresses stored values. Each is a version byte followed by one zstd frame."""

from collections.abc import Callable, Sequence
from functools import cached_property

import zstandard

from counterfoil.ledger.errors import Tampered

_VERSION = b"\x01"


class CorruptValue(Tampered):
    """A stored value cannot be read."""

    error_type = "Damaged"


class Codec:
    """Compresses and decompresses values, with an optional dictionary. It is not thread-safe."""

    def __init__(self, dictionary: bytes | None = None) -> None:
        self._dictionary = (
            zstandard.ZstdCompressionDict(dictionary, zstandard.DICT_TYPE_RAWCONTENT) if dictionary else None
        )

    @cached_property
    def _compressor(self) -> zstandard.ZstdCompressor:
        return zstandard.ZstdCompressor(level=3 if self._dictionary is None else 1, dict_data=self._dictionary)

    @cached_property
    def _decompress(self) -> Callable[..., bytes]:
        return zstandard.ZstdDecompressor(dict_data=self._dictionary).decompress

    def pack_all(self, values: Sequence[bytes]) -> list[bytes]:
        # One call for all, because each call gives up the GIL and must then wait for the event loop to yield it.
        packed = self._compressor.multi_compress_to_buffer(list(values))
        return [_VERSION + packed[index].tobytes() for index in range(len(values))]

    def unpack(self, packed: bytes) -> bytes:
        if not isinstance(packed, bytes) or packed[:1] != _VERSION:
            raise CorruptValue("A stored value is damaged, or a newer version wrote it.")
        try:
            return self._decompress(packed[1:], allow_extra_data=False)
        except zstandard.ZstdError:
            raise CorruptValue("A stored value is damaged.") from None
