"""`fedtrain evaluate`: scores a run's model on its own held-out data, or on other data."""

import contextlib
import dataclasses
import logging
import math
import sys
from collections.abc import Sequence

from fedtrain.assembly.preparation import ENCODING_ADVICE
from fedtrain.assembly.trained import ModelChoice, ReadingSettings, TrainedModel
from fedtrain.cli import flags
from fedtrain.cli.json_output import OutputSettings, print_json
from fedtrain.core.csv_text import csv_line
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import setting
from fedtrain.core.user_code import FROM_PYTHON
from fedtrain.data import inference
from fedtrain.data.clients import Client
from fedtrain.data.loading import load_data
from fedtrain.evaluation.evaluator import Groups
from fedtrain.evaluation.personal import one_for_each
from fedtrain.evaluation.tally import Scores

_log = logging.getLogger(__name__)

USAGE = """fedtrain evaluate RUN [DATA] [--flag=value ...]

Scores the model on the run's own test data or, given DATA, on all of its labelled examples (on its
test part, if it has one). They are encoded as the training data was."""


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    """Evaluation."""

    data: str | None = setting(None, "Another way to give DATA.", aliases=["test_data"])
    split: str | None = setting(
        None,
        "The part of the run's own data to score. With this flag, DATA says where that data has "
        "moved to. Default: test.",
        choices=("test", "validation", "train"),
    )
    per_client: bool = setting(False, "Print each client's scores instead, as CSV.")


def main(argv: list[str]) -> int:
    classes = (ModelChoice, EvaluateSettings, ReadingSettings, OutputSettings)
    arguments = flags.parse(argv, *classes, usage=USAGE, positional=["RUN", "[DATA]"])
    settings, as_json = arguments.settings(EvaluateSettings), arguments.given.get("json")
    location, *files = [*arguments.positional, *filter(None, [settings.data])]
    if len(files) > 1:
        raise UsageError(f"Both {files[0]} and --data={files[1]} name the data. Give one.")
    trained = TrainedModel.load(location, arguments.settings(ModelChoice))
    reading = arguments.settings(ReadingSettings)
    if files and not settings.split:
        clients = inference.load_clients(
            files[0], trained.assets, trained.data_settings(**vars(reading))
        )
    else:
        clients = _own_clients(trained, settings.split or "test", reading.encoding, *files)

    with contextlib.closing(trained.evaluator(trained.build(needs_loss=True))) as evaluator:
        scores = evaluator.evaluate_groups(_with_models(trained, clients))
    if not scores.client_ids:
        raise UsageError("The data has no labelled example to score. Check its label column.")
    if settings.per_client:
        _print_clients(scores, bool(as_json))
    elif as_json:
        print_json({"round": trained.round_num, **scores.columns()})
    else:
        _print_summary(scores)
    return 0


def _with_models(trained: TrainedModel, clients: Sequence[Client]) -> Groups:
    """As in training, a client that has a model of its own is scored with that."""
    if trained.clients and any(trained.clients.has_trained(c.id) for c in clients):
        _log.info("Each client is scored with its own model.")
        return trained.clients.with_models(clients)
    trained.warn_if_untrained()
    return [(trained.weights, clients)]


def _own_clients(
    trained: TrainedModel, split: str, encoding: str | None, moved_to: str = ""
) -> Sequence[Client]:
    given = {"data": moved_to, "encoding": encoding}
    settings = trained.data_settings(**{name: value for name, value in given.items() if value})
    settings = dataclasses.replace(settings, class_weight=None)  # They count in training only.
    if FROM_PYTHON in (settings.data, settings.test_data):
        raise UsageError("This run's data came from a Python program. Give a file to score.")
    model, seed = trained.settings["model"], trained.settings["seed"]
    try:
        data = load_data(settings, model=model, seed=seed, assets=trained.assets)
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf it has moved, use `fedtrain evaluate RUN DATA --split={split}`."
        ) from error
    if data.fingerprint != trained.settings["data_fingerprint"]:
        raise UsageError(
            f"{settings.data} is not the data that the run was trained on, so it cannot be split "
            f"as that was. To score all of it, use `fedtrain evaluate RUN {settings.data}`.\n"
            + ENCODING_ADVICE
        )
    if not len(clients := getattr(data, split)):
        raise UsageError(f"This run has no {split} data. Give a file to score, or another --split.")
    return one_for_each(data, clients) if trained.clients else clients


def _print_summary(scores: Scores) -> None:
    columns = scores.columns()
    width = max(map(len, columns))
    for name, value in columns.items():
        print(f"{name:<{width}}  {format(value, '.6g' if isinstance(value, float) else '')}")


def _print_clients(scores: Scores, as_json: bool) -> None:
    names = ["client_id", "num_examples", *scores.by_client]
    metrics = (
        [None if math.isnan(value) else value for value in values.tolist()]
        for values in scores.by_client.values()
    )
    rows = zip(scores.client_ids, scores.num_examples.tolist(), *metrics, strict=True)
    if as_json:
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    else:
        sys.stdout.writelines(map(csv_line, [names, *rows]))
