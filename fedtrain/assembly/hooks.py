"""Builds the hooks and views of a run from its settings."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.personal import may_give_own_models
from fedtrain.assembly.config import Config
from fedtrain.assembly.process import client_setup
from fedtrain.backends.protocol import Backend
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.clients import Client, FederatedData
from fedtrain.engines.threads import ThreadEngine
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.evaluation.fine_tuning import FineTuning
from fedtrain.hooks.client_table import ClientTable
from fedtrain.hooks.divergence import Divergence
from fedtrain.hooks.evaluation import Evaluation
from fedtrain.hooks.population import LabelMix, Participation
from fedtrain.hooks.selection import BestModel, Criterion, EarlyStopping, StopAt
from fedtrain.hooks.settings import HookSettings
from fedtrain.hooks.tensorboard import TensorBoard
from fedtrain.hooks.trackers.hook import Trackers
from fedtrain.loop.hook_protocol import Hook
from fedtrain.loop.views import View

_log = logging.getLogger(__name__)


def build_hooks(
    config: Config,
    backend: Backend,
    data: FederatedData,
    model_fn: Callable[[], Any],
    extra_hooks: Sequence[Hook] = (),
    attackers: Attackers | None = None,
) -> tuple[list[Hook], list[View]]:
    """Users' hooks come after evaluation and before selection, so each sees what it needs."""
    settings = config.hooks
    workers = config.engine.workers if config.engine.engine == "local" else None
    participation = ClientTable(
        "participation.csv", Participation.name, settings.max_client_file_mb
    )
    hooks: list[Hook] = [Participation(participation)]
    views: list[View] = [participation, *([TensorBoard()] if settings.tensorboard else [])]
    if settings.rounds_per_eval and (data.test or data.validation):
        if count := settings.num_eval_clients:
            test, validation = _sample(data.test, count), _sample(data.validation, count)
            data = dataclasses.replace(data, test=test, validation=validation)
        scores = ClientTable("clients.csv", Evaluation.name, settings.max_client_file_mb)
        evaluation = Evaluation(
            data,
            functools.partial(Evaluator, backend, model_fn, data.task, config.run.seed, workers),
            every=settings.rounds_per_eval,
            last_round=config.run.total_rounds,
            table=scores,
            clients_are_alone=config.run.baseline == "alone",
            may_have_own_models=config.run.baseline == "none"
            and may_give_own_models(config.method.algorithm, config.method.personal_layers),
            algorithm=config.method.algorithm,
            attackers=attackers,
            fine_tuning=_fine_tuning(config, backend, data, model_fn),
        )
        hooks.append(evaluation)
        if evaluation.scores_each_client:
            views.append(scores)
        if data.task.kind == "classification":
            hooks.append(LabelMix(data))
    hooks.append(Divergence())
    own_hooks = [*map(_load_hook, settings.hooks), *extra_hooks]
    trackers = [Trackers(settings.trackers)] if settings.trackers else []  # Last, for whole rows.
    return [*hooks, *own_hooks, *_selection(settings, data, bool(own_hooks)), *trackers], views


def _sample(clients: Sequence[Client], count: int) -> Sequence[Client]:
    places = derive_rng(0, purpose="evaluation clients").permutation(len(clients))[:count]
    return [clients[place] for place in sorted(places.tolist())]


def _fine_tuning(
    config: Config, backend: Backend, data: FederatedData, model_fn: Callable[[], Any]
) -> FineTuning | None:
    epochs, rate = config.hooks.finetune_epochs, config.hooks.finetune_learning_rate
    if not epochs or config.run.baseline in ("alone", "majority"):
        return None  # Those have no shared model to start from.
    setup = client_setup(config.method, model_fn, config.run.seed, config.backend)
    setup = dataclasses.replace(setup, local=dataclasses.replace(setup.local, epochs=epochs))
    engine = ThreadEngine(backend.trainer(setup), workers=1)
    if rate is None:
        rate = config.method.client.learning_rate or 0.0
    return FineTuning(engine, data, rate)


def _load_hook(reference: str) -> Hook:
    hook = user_code.load(reference, "--hooks")
    if isinstance(hook, type):
        with user_code.blaming(f"--hooks={reference}: making an instance"):
            hook = hook()
    if not callable(hook):
        raise UsageError(
            f"--hooks={reference} is a {type(hook).__name__}, which cannot be called. A hook takes "
            "(server_state, train_metrics, round_num)."
        )
    return hook


def _selection(settings: HookSettings, data: FederatedData, has_own_hooks: bool) -> list[Hook]:
    if not settings.best_metric and not settings.early_stopping_patience:
        return []
    metric, split = settings.best_metric or "loss", "train"
    if settings.rounds_per_eval and (data.validation or data.test):
        split = "validation" if data.validation else "eval"
    criterion = Criterion(metric, split, settings.best_mode)
    is_bare = not metric.startswith(("train/", "eval/", "validation/"))
    if metric.startswith("eval/") or (is_bare and split == "eval" and not has_own_hooks):
        _log.warning(
            "The best round is chosen on the test data, which flatters its score. %s",
            f"--best_metric={metric.removeprefix('eval/')} would use the validation data."
            if data.validation
            else "--validation_fraction=0.1 holds out data to choose on.",
        )
    is_of_training = metric.startswith("train/") or (is_bare and split == "train")
    expected_by = max(settings.rounds_per_eval, 1) if has_own_hooks else int(is_of_training)
    hooks: list[Hook] = [BestModel(criterion, expected_by, is_required=not has_own_hooks)]
    if patience := settings.early_stopping_patience:
        min_delta = settings.early_stopping_min_delta
        hooks.append(EarlyStopping(criterion, patience, min_delta, settings.rounds_per_eval))
    if settings.stop_at is not None:
        hooks.append(StopAt(criterion, settings.stop_at, settings.rounds_per_eval))
    return hooks
