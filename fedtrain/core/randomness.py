"""Randomness is derived from what it is for, never carried, so a replayed round is the same."""

import hashlib
import json

import numpy as np


def derive_seed(seed: int, round_num: int = 0, client_id: object = "", purpose: str = "") -> int:
    """Returns a 63-bit seed that depends on these four values alone, on every machine."""
    key = json.dumps([int(seed), int(round_num), str(client_id), purpose]).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def derive_rng(
    seed: int, round_num: int = 0, client_id: object = "", purpose: str = ""
) -> np.random.Generator:
    """Returns a NumPy generator seeded by `derive_seed`."""
    return np.random.default_rng(derive_seed(seed, round_num, client_id, purpose))
