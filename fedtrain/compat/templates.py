"""Whether a checkpoint fits the template that the 2019 functions are given to read it with."""

import re
from typing import Any

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import IncompatibleCheckpointError
from fedtrain.core import nest
from fedtrain.core.messages import as_list

# What rounds add to our `ServerState`, wherever in a nest it lies.
_GROWN = re.compile(r"(^|/)(aggregator_state|algorithm_state/clients)/")


def fixed_layout(state: Any) -> dict[str, str]:
    """Returns the layout of a state as `initialize` gives it."""
    return {path: leaf for path, leaf in nest.layout(state).items() if not _GROWN.search(path)}


def restore(checkpoint: Checkpoint, template: Any) -> Any:
    """Returns the state as the template's classes. The template may be a run's first state."""
    differences = nest.layout_differences(fixed_layout(checkpoint.state), fixed_layout(template))
    if differences and checkpoint.initial_layout != nest.layout(template):
        raise IncompatibleCheckpointError(
            f"{checkpoint.path} does not fit the template:{as_list(differences)}\n"
            "Pass a template with the structure, shapes and dtypes of what was saved."
        )
    return nest.restore(checkpoint.state, template)
