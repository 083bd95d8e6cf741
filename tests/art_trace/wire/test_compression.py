import gzip
import zlib

import brotli
import pytest
import zstandard

from art_trace.wire.compression import decoder_for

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
