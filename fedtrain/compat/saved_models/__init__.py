"""Reads the checkpoints of the 2019 research code and of TFF. TensorFlow is loaded to read one."""

from fedtrain.compat.saved_models.experiments import HOOK_NAME, read_checkpoint
from fedtrain.compat.saved_models.nests import is_saved_model, read_nest

__all__ = ["HOOK_NAME", "is_saved_model", "read_checkpoint", "read_nest"]
