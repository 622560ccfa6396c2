"""Where clients run, and on how many cores."""

import dataclasses

from fedtrain.core.settings import OnChange, setting


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    """The engine's flags."""

    engine: str = setting(
        "local",
        "Where clients run: on this machine's threads, on Ray, or in TensorFlow Federated.",
        choices=("local", "ray", "tff"),
        on_change=OnChange.FREE,
    )
    workers: int | None = setting(
        None,
        "Clients trained side by side. Changes no bit. "
        "Default: the cores this process may use, divided by --kernel_threads.",
        minimum=1,
        on_change=OnChange.FREE,
    )
    kernel_threads: int = setting(
        1,
        "Threads inside each matrix product or convolution. Raise it when a round has fewer "
        "clients than the machine has cores. It can change the rounding.",
        minimum=1,
    )
    ray_address: str | None = setting(
        None,
        "The Ray cluster to join. Without it, --engine=ray starts Ray on this machine.",
        on_change=OnChange.FREE,
    )
