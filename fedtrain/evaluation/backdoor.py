"""How often a backdoor's trigger works."""

import math

import numpy as np

from fedtrain.algorithms.attacks.attackers import Attackers
from fedtrain.algorithms.labels import classes_of, num_classes_of
from fedtrain.backends.batching import pack
from fedtrain.core.errors import UsageError
from fedtrain.evaluation.evaluator import Evaluator, Groups
from fedtrain.evaluation.metrics import class_probabilities

_EXAMPLES_AT_ONCE = 2048


def success_rate(attackers: Attackers, evaluator: Evaluator, groups: Groups) -> float:
    """Returns the share of triggered examples of other classes that are given the target class."""
    fooled = total = 0
    for weights, clients in groups:
        for batch in pack(clients, _EXAMPLES_AT_ONCE):
            x, target = attackers.trigger(batch.x)
            outputs = evaluator.predict(weights, x)
            classes = classes_of(batch.y, count := num_classes_of(outputs), attackers.flag).ravel()
            if np.ndim(target) or target not in range(count or 0):
                raise UsageError(
                    f"The class of {type(attackers.attack).__name__}.trigger, {target!r:.60}, is "
                    f"none of the model's. They count from 0, and there are {count}."
                )
            predicted = class_probabilities(outputs, evaluator.gives_logits).argmax(axis=1)
            fooled += int(np.sum((predicted == target) & (classes != target)))
            total += int(np.sum(classes != target))
    return fooled / total if total else math.nan
