"""What computes, and how its work is cut up. Each of these can change the rounding."""

import dataclasses

from fedtrain.core.settings import setting

BACKENDS = ("tensorflow", "jax")


@dataclasses.dataclass(frozen=True)
class BackendSettings:
    """What computes."""

    backend: str = setting(
        "tensorflow", "The framework that Keras runs on.", choices=BACKENDS, added_later=True
    )
    clients_per_block: int | None = setting(
        None,
        "With --backend=jax, the clients that train together in one traced program. It can "
        "change the rounding. Default: 1 on a CPU, and on a GPU up to 200, by the model's size.",
        minimum=1,
        added_later=True,
    )
    kernel_threads: int = setting(
        1,
        "Threads inside each matrix product or convolution. Raise it when a round has fewer "
        "clients than the machine has cores. It can change the rounding.",
        minimum=1,
    )

    def __post_init__(self) -> None:
        # Not refused on TensorFlow, so that a sweep or a resumed run can change the backend alone.
        if self.backend != "jax":
            object.__setattr__(self, "clients_per_block", None)
