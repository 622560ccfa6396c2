"""The absl flags that the running binary has defined for itself, in any of its modules."""

import re
import sys
from collections.abc import Container, Mapping
from typing import Any

from fedtrain.assembly.config import MODEL_FLAGS_GIVEN
from fedtrain.checkpoint import changes
from fedtrain.core.arguments import plain
from fedtrain.core.settings import OnChange

# The key, among a run's settings, of each own flag's texts as a command line would give them.
TEXTS = "_own_flags"
# Marks an own flag whose name is also one of fedtrain's settings.
PREFIX = "binary/"

_LIBRARIES = re.compile(
    r"(fedtrain|absl|jax|jaxlib|keras|tf_keras|tensorboard|tensorflow\w*|chex|grain|orbax)(\.|$)"
)
# Settings are copied to reports and trackers, where these must not end up.
_SECRETS = re.compile(r"passw|secret|credential|(api|access)_?key|(access|api|auth|hf)_token", re.I)
_PLACE_AND_LENGTH = ("root_output_dir", "exp_name", "total_rounds", "rounds_per_checkpoint")


def to_check(taken: Container[str], saved: Mapping[str, Any] | None = None) -> changes.Config:
    """Returns the flags as settings whose change is announced. `taken` has the names in use."""
    flags = _own_flags()
    if not flags and saved and TEXTS in saved:  # Resumed by a command, so they still describe it.
        return {key: (saved[key], OnChange.FREE) for key in (*saved[TEXTS], TEXTS)}
    settings: dict[str, Any] = {}
    texts = {}
    for flag in flags:
        key = PREFIX + flag.name if flag.name in taken else flag.name
        # A binary may say where and how long to train with flags of its own.
        on_change = OnChange.FREE if flag.name in _PLACE_AND_LENGTH else OnChange.ANNOUNCED
        settings[key] = (plain(flag.value), on_change)
        if saved and MODEL_FLAGS_GIVEN in saved:  # Release 0.1.0 recorded neither kind of flag.
            settings[key] += (plain(flag.default),)
        texts[key] = _texts(flag)
    return {**settings, TEXTS: (texts, OnChange.FREE)} if texts else {}


def _own_flags() -> list[Any]:
    module = sys.modules.get("absl.flags")
    if module is None or not module.FLAGS.is_parsed():
        return []
    registry = module.FLAGS
    found = {
        flag.name: flag
        for source, flags in registry.flags_by_module_dict().items()
        if source == sys.argv[0] or not _LIBRARIES.match(source)
        for flag in flags
        if flag.name in registry and registry[flag.name] is flag
        if not _SECRETS.search(flag.name) and not flag.help.startswith("Alias for --")
    }
    return [found[name] for name in sorted(found)]


def _texts(flag: Any) -> list[str]:
    """Returns what follows the equals sign: once, several times for a list, or never for None."""
    if flag.value is None:
        return []
    if flag.boolean:
        return [str(bool(flag.value)).lower()]
    is_repeated = isinstance(flag, sys.modules["absl.flags"].MultiFlag)
    serialize = flag.serializer.serialize if flag.serializer else str
    return [serialize(value) for value in (flag.value if is_repeated else [flag.value])]
