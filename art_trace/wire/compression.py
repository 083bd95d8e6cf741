"""Undoes a `Content-Encoding`, chunk by chunk."""

from __future__ import annotations

import functools
import importlib
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

Decode = Callable[[bytes], bytes]

MAX_PLAIN_BYTES = 256 << 20

_MAX_LAYERS = 3


class TooLarge(ValueError):
    """The body grew past its limit as it was decoded."""


def decoder_for(content_encoding: str, limit: int = MAX_PLAIN_BYTES) -> Decode:
    """Return a function from each chunk as sent to the plain bytes that it completes.

    It raises `TooLarge` once they add up to more than `limit`. Brotli and Zstandard need the same
    optional packages that the HTTP libraries use. A client asks for those encodings only when it
    has them.
    """
    names = [name for name in _names(content_encoding) if name in _STEPS]
    if len(names) > _MAX_LAYERS:
        raise ValueError(f"it is encoded more than {_MAX_LAYERS} times over")
    steps = [_Bounded(*_STEPS[name], limit) for name in reversed(names)]

    def decode(chunk: bytes) -> bytes:
        for step in steps:
            chunk = step(chunk)
        return chunk

    return decode


@functools.lru_cache(maxsize=64)
def decodable(accept_encoding: str) -> str:
    """Return an `Accept-Encoding` without the encodings that this installation cannot undo."""
    offers = [offer for offer in _names(accept_encoding) if _can_decode(offer.partition(";")[0])]
    return ", ".join(offers) or "identity"


def _names(header: str) -> list[str]:
    return [name.strip() for name in header.lower().split(",")]


def _can_decode(name: str) -> bool:
    try:
        _STEPS[name][0]()
    except (KeyError, ImportError):
        return name == "identity"
    return True


class _Bounded:
    """Not every library can cap its output, so each gets its input in slices too small to harm."""

    def __init__(self, create: Callable[[], Decode], slice_bytes: int, limit: int) -> None:
        self._decode = create()
        self._slice_bytes = slice_bytes
        self._limit = limit
        self._total = 0

    def __call__(self, chunk: bytes) -> bytes:
        plain = []
        for start in range(0, len(chunk), self._slice_bytes):
            plain.append(self._decode(chunk[start : start + self._slice_bytes]))
            self._total += len(plain[-1])
            if self._total > self._limit:
                raise TooLarge(f"it is over {self._limit:,} bytes once decoded")
        return b"".join(plain)


class _Frames:
    """gzip and Zstandard bodies may hold several frames, each needing a fresh decompressor."""

    def __init__(self, create: Callable[[], Any]) -> None:
        self._create = create
        self._frame = create()

    def __call__(self, chunk: bytes) -> bytes:
        plain = []
        while chunk:
            plain.append(self._frame.decompress(chunk))
            if not self._frame.eof:
                break
            chunk, self._frame = self._frame.unused_data, self._create()
        return b"".join(plain)


class _Deflate:
    """Servers send `deflate` with or without the zlib header; the first two bytes tell."""

    def __init__(self) -> None:
        self._head = b""
        self._decompress: Decode | None = None

    def __call__(self, chunk: bytes) -> bytes:
        if self._decompress is None:
            chunk = self._head = self._head + chunk
            if len(chunk) < 2:
                return b""
            has_header = chunk[0] & 0x0F == 8 and int.from_bytes(chunk[:2]) % 31 == 0
            bits = zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
            self._decompress = zlib.decompressobj(bits).decompress
        return self._decompress(chunk)


def _gzip() -> Decode:
    return _Frames(lambda: zlib.decompressobj(zlib.MAX_WBITS | 16))


def _brotli() -> Decode:
    process: Decode = _first_installed("brotli", "brotlicffi").Decompressor().process
    return process


def _zstd() -> Decode:
    module = _first_installed("compression.zstd", "backports.zstd", "zstandard")
    if module.__name__ == "zstandard":
        return _Frames(lambda: module.ZstdDecompressor().decompressobj())
    return _Frames(module.ZstdDecompressor)


def _first_installed(*names: str) -> ModuleType:
    for name in names:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise ImportError(f"decoding this body needs one of: {', '.join(names)}")


# With the size of slice that can grow to about 16 MB at most.
_STEPS: dict[str, tuple[Callable[[], Decode], int]] = {
    "gzip": (_gzip, 16384),
    "x-gzip": (_gzip, 16384),
    "deflate": (_Deflate, 16384),
    "br": (_brotli, 8),
    "zstd": (_zstd, 512),
}
