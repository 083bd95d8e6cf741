"""Undoes a `Content-Encoding`, chunk by chunk."""

from __future__ import annotations

import importlib
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

Decode = Callable[[bytes], bytes]


def decoder_for(content_encoding: str) -> Decode:
    """Return a function from each chunk as sent to the plain bytes that it completes.

    Brotli and Zstandard need the same optional packages that the HTTP libraries use. A client
    asks for those encodings only when it has them.
    """
    names = [name.strip() for name in content_encoding.lower().split(",")]
    steps = [_STEPS[name]() for name in reversed(names) if name in _STEPS]

    def decode(chunk: bytes) -> bytes:
        for step in steps:
            chunk = step(chunk) if chunk else chunk
        return chunk

    return decode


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


_STEPS: dict[str, Callable[[], Decode]] = {
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _Deflate,
    "br": _brotli,
    "zstd": _zstd,
}
