"""Asks a run's model what data it takes, before the data is encoded."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from fedtrain.assembly import process
from fedtrain.assembly.config import Config
from fedtrain.core import garbage
from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.data.signature import Signature
from fedtrain.models import arguments, catalog
from fedtrain.models.building import call_seeded
from fedtrain.models.model_fn import ModelFn

_ANY_SIZE = 2  # Stands for the size of a vocabulary that has not been counted yet.


def ask_model(config: Config, function: Callable[[], Any] | None, task: Task | None) -> Signature:
    """`function` is a model that came from Python."""
    model = function or config.run.model
    if not model or model in catalog.BUILT_IN:
        return Signature()
    process.start_backend(config.backend, config.engine)
    from fedtrain.models.signature import signature_of  # It imports Keras.

    names = [*config.data.embedding_columns, *filter(None, [config.data.text_column])]
    sizes = collections.defaultdict(lambda: _ANY_SIZE, dict.fromkeys(names, _ANY_SIZE))
    model_fn = ModelFn(model, task or Task("compiled", (), "float32", 0, vocabulary_sizes=sizes))
    given = arguments.parse(config.model_flags, model_fn.defaults(), str(config.run.model))
    model_fn = dataclasses.replace(model_fn, arguments=given)
    is_provisional = task is None and model_fn.needs_vocabulary_sizes()
    try:
        with garbage.short_lived():  # A model is full of cycles, which would keep its weights.
            seed = config.run.seed
            signature = call_seeded(lambda: signature_of(model_fn.unchecked(), task), seed)
    except UsageError:
        if not is_provisional:
            raise
        signature = Signature()
    return dataclasses.replace(signature, needs_inputs=True) if is_provisional else signature
