"""How a part declares its settings. The command line turns each one into a flag."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any


class OnChange(enum.Enum):
    """What happens when a run is resumed with another value."""

    FREE = "free"  # Cannot alter the result.
    NEEDS_CONSENT = "needs_consent"  # Needs --allow_config_change, and is recorded.
    NEEDS_NEW_RUN = "needs_new_run"  # Needs a new run, perhaps with --init_from.


def setting(
    default: Any,
    help: str,
    *,
    on_change: OnChange = OnChange.NEEDS_CONSENT,
    choices: Sequence[str] = (),
    aliases: Sequence[str] = (),
    minimum: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Declares a field of a frozen dataclass. The field's name is the flag's name.

    The field is a bool, int, float, str or tuple[str, ...], or one of those or None.
    """
    return dataclasses.field(
        default=default,
        metadata={
            "help": help,
            "on_change": on_change,
            "choices": tuple(choices),
            "aliases": tuple(aliases),
            "minimum": minimum,
            "maximum": maximum,
        },
    )
