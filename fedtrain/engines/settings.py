"""Where clients run, and on how many cores."""

import dataclasses

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    """Where clients run."""

    engine: str = setting(
        "local",
        "Where clients run: on this machine's threads, on Ray, or in TensorFlow Federated.",
        choices=("local", "ray", "tff"),
        on_change=OnChange.FREE,
    )
    workers: int | None = setting(
        None,
        "Clients trained side by side. The results do not depend on it. "
        "Default: the cores this process may use, divided by --kernel_threads.",
        minimum=1,
        on_change=OnChange.FREE,
    )
    ray_address: str | None = setting(
        None,
        "The Ray cluster to join. Without it, --engine=ray starts Ray on this machine.",
        on_change=OnChange.FREE,
    )

    def __post_init__(self) -> None:
        if self.ray_address and self.engine != "ray":
            raise UsageError("--ray_address needs --engine=ray. Add that, or leave this out.")
