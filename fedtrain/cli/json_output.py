"""`--json`, which several commands take."""

import dataclasses
import json
from typing import Any

from fedtrain.core.settings import setting


@dataclasses.dataclass(frozen=True)
class OutputSettings:
    """Output."""

    json: bool = setting(False, "Print JSON, for scripts.")


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))
