"""Randomness is derived from what it is for, never carried, so a replayed round is the same."""

import hashlib
import json

import numpy as np

_json = json.JSONEncoder().encode


def derive_seed(seed: int, round_num: int = 0, client_id: object = "", purpose: str = "") -> int:
    """Returns a 63-bit seed that depends on these four values alone, on every machine.

    Args:
      seed: The run's seed.
      round_num: The round, or 0 for something that is drawn once in a run.
      client_id: The client's id. Leave it out for what the server draws.
      purpose: Any text that tells this draw from the others of that round and client.

    Example:
      >>> fedtrain.derive_seed(0, 1, "0", "shuffle")
      6722641053415370461
    """
    # The four as a JSON list. `json.dumps` of the whole would take several times as long.
    key = f"[{int(seed)}, {int(round_num)}, {_json(str(client_id))}, {_json(purpose)}]".encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def derive_rng(
    seed: int, round_num: int = 0, client_id: object = "", purpose: str = ""
) -> np.random.Generator:
    """Returns a NumPy generator seeded with `derive_seed(seed, round_num, client_id, purpose)`.

    Example:
      >>> fedtrain.derive_rng(0, 1, "0", "shuffle").permutation(8).tolist()
      [7, 2, 1, 5, 3, 6, 0, 4]
    """
    return np.random.default_rng(derive_seed(seed, round_num, client_id, purpose))
