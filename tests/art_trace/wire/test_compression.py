import gzip
import tracemalloc
import zlib

import brotli
import pytest
import zstandard

from art_trace.wire.compression import TooLarge, decoder_for

PLAIN = "Zürich ".encode() * 50


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("identity", PLAIN),
        ("GZIP", gzip.compress(PLAIN[:9]) + gzip.compress(PLAIN[9:])),
        ("deflate", zlib.compress(PLAIN)),
        ("deflate", zlib.compress(PLAIN, wbits=-15)),
        ("br", brotli.compress(PLAIN)),
        ("zstd", zstandard.compress(PLAIN[:9]) + zstandard.compress(PLAIN[9:])),
        ("gzip, br", brotli.compress(gzip.compress(PLAIN))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_decodes_however_it_is_split(encoding, data):
    for size in range(1, len(data) + 1):
        decode = decoder_for(encoding)
        assert b"".join(decode(data[at : at + size]) for at in range(0, len(data), size)) == PLAIN


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", lambda plain: gzip.compress(plain[: 2**20]) * 128),
        ("deflate", lambda plain: zlib.compress(plain, 1)),
        ("br", lambda plain: brotli.compress(plain, quality=4)),
        ("zstd", zstandard.compress),
        ("gzip, gzip", lambda plain: gzip.compress(gzip.compress(plain[: 2**20]) * 128)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bomb_stops_near_the_limit(encoding, compress):
    bomb = compress(bytes(128 * 2**20))
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            decoder_for(encoding, limit=2**20)(bomb)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_spans_chunks_and_is_exact():
    decode = decoder_for("gzip", limit=2 * len(PLAIN))
    assert decode(gzip.compress(PLAIN)) + decode(gzip.compress(PLAIN)) == 2 * PLAIN
    with pytest.raises(TooLarge):
        decode(gzip.compress(b"!"))
