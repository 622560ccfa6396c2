"""The settings of evaluation, model selection and users' hooks."""

import dataclasses

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting


@dataclasses.dataclass(frozen=True)
class HookSettings:
    """Evaluation and hooks."""

    rounds_per_eval: int = setting(
        1,
        "Evaluate at round 0, every this many rounds and at the last. 0 never evaluates.",
        on_change=OnChange.FREE,
        minimum=0,
    )
    num_eval_clients: int | None = setting(
        None,
        "Evaluate on this many of the test and validation clients: a random sample, the same in "
        "every round and for every --seed. Default: all.",
        minimum=1,
    )
    hooks: tuple[str, ...] = setting(
        (),
        "Your own hooks, as file.py:name or module:name, separated by commas.",
        on_change=OnChange.FREE,
    )
    best_metric: str | None = setting(
        None,
        "The column of results.csv by which the best model is kept in the checkpoint. A bare "
        "name such as accuracy means the validation data's, or else the test data's.",
    )
    best_mode: str = setting(
        "auto",
        "Whether --best_metric is minimised or maximised. auto judges by its name.",
        choices=("auto", "min", "max"),
    )
    early_stopping_patience: int = setting(
        0,
        "Stop after this many evaluations in a row without a better --best_metric (default: "
        "loss). 0 never stops early.",
        minimum=0,
    )
    early_stopping_min_delta: float = setting(
        0.0, "The smallest gain that early stopping counts as better.", minimum=0
    )
    stop_at: float | None = setting(None, "Stop once --best_metric has reached this value.")
    finetune_epochs: int = setting(
        0,
        "At each evaluation, also score each client after it has trained the model on its own "
        "data for this many epochs.",
        on_change=OnChange.FREE,
        minimum=0,
    )
    finetune_learning_rate: float | None = setting(
        None,
        "The rate of fine-tuning. Default: --client_learning_rate.",
        on_change=OnChange.FREE,
        minimum=0,
    )
    max_client_file_mb: float = setting(
        16.0,
        "The size past which clients.csv or participation.csv, which checkpoints also hold, is "
        "halved by dropping every other round.",
        on_change=OnChange.FREE,
        minimum=0,
    )
    tensorboard: bool = setting(True, "Write TensorBoard events.", on_change=OnChange.FREE)
    trackers: tuple[str, ...] = setting(
        (),
        "Experiment trackers to report to, separated by commas. Their own variables set them up.",
        on_change=OnChange.FREE,
        choices=("mlflow", "wandb"),
        added_later=True,
    )

    def __post_init__(self) -> None:
        if self.stop_at is not None and not self.best_metric:
            raise UsageError("--stop_at needs a column to watch, as in --best_metric=accuracy.")
        if self.finetune_epochs and not self.rounds_per_eval:
            raise UsageError(
                "--finetune_epochs is part of evaluation, which --rounds_per_eval=0 turns off. "
                "Set --rounds_per_eval to 1 or more."
            )
