"""The names of columns that fedtrain fills itself, and other names for metrics that have them."""

from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")

_OURS = frozenset({
    # In clients.csv, and under eval/.
    "round", "split", "client_id", "loss", "num_examples", "num_clients", "num_empty_clients",
    "evaluation_secs",
    # Under train/.
    "num_finished", "num_dropped", "num_empty", "num_non_finite", "update_non_finite",
    "update_norm", "bytes_down", "bytes_up", "client_learning_rate", "server_learning_rate",
    "prepare_datasets_secs", "training_secs", "total_round_secs", "write_checkpoint_secs",
    "elapsed_secs",
    # The lists that hooks get.
    "sampled_clients", "finished_clients", "client_losses", "client_update_norms",
    "client_reasons", "client_is_attacker",
})  # fmt: skip
_OUR_GROUPS = ("client_mean/", "client_worst/", "client_p10/", "client_std/")


def as_columns(metrics: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Gives each of a model's metrics a name that neither we nor another of them have."""
    metrics = list(metrics)
    ours = _OURS | {name for name, _ in metrics if name.startswith(_OUR_GROUPS)}
    return apart_from(ours, metrics)


def apart_from(taken: Collection[str], metrics: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A name that is taken gets `metric_` before it, and a repeated one a number, as in Keras."""
    metrics = list(metrics)
    given = {name for name, _ in metrics}
    named: dict[str, T] = {}
    for name, value in metrics:
        column = stem = f"metric_{name}" if name in taken else name
        count = 0
        while column in named or (column != name and column in given):
            count += 1
            column = f"{stem}_{count}"
        named[column] = value
    return named
