"""Seeds that follow from the run's, so that timing cannot change what is sampled."""

import hashlib


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
