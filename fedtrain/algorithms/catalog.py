"""From settings to an algorithm and a chain of aggregators."""

import logging
from typing import Any, cast

from fedtrain.algorithms.aggregators.base import Combiner, Mean, Stage
from fedtrain.algorithms.aggregators.bounds import Clipping, Zeroing
from fedtrain.algorithms.aggregators.byzantine import Krum, Median, TrimmedMean
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.aggregators.quantization import Quantization
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.fedprox import FedProx
from fedtrain.algorithms.fedsgd import FedSGD
from fedtrain.algorithms.flars import FlarsClients
from fedtrain.algorithms.mime_lite import MimeLite
from fedtrain.algorithms.scaffold import Scaffold
from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.algorithms.work import StatelessOptimizer
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.optimizers.rules import SGD

_log = logging.getLogger(__name__)


def build_algorithm(
    settings: TrainingSettings, client_optimizer: StatelessOptimizer, num_clients: int | None
) -> FedAvg:
    if settings.algorithm in ("fedsgd", "scaffold") and client_optimizer != SGD():
        raise UsageError(f"{settings.algorithm} needs plain SGD as the client optimizer.")
    match settings.algorithm:
        case "fedavg":
            return FlarsClients() if settings.server_optimizer == "flars" else FedAvg()
        case "fedsgd":
            if settings.client_learning_rate != TrainingSettings().client_learning_rate:
                _log.warning("fedsgd ignores --client_learning_rate. Use --server_learning_rate.")
            return FedSGD(settings.client_clip_norm)
        case "fedprox":
            return FedProx(cast(float, settings.proximal_strength))
        case "scaffold":
            return Scaffold(_population(num_clients, "scaffold"))
        case "mime_lite":
            return MimeLite(client_optimizer)
    found = user_code.load(settings.algorithm, "--algorithm")
    with user_code.blaming(f"--algorithm={settings.algorithm}"):
        return as_algorithm(found)


def as_algorithm(given: Any) -> FedAvg:
    """Takes a subclass of `FedAvg` that needs no arguments, or an instance of one."""
    if isinstance(given, type) and issubclass(given, FedAvg):
        return given()
    if not isinstance(given, FedAvg):
        raise UsageError(
            f"{given!r} is not an algorithm. Give a subclass of fedtrain.FedAvg, or an instance "
            "of one."
        )
    return given


def build_chain(settings: TrainingSettings, num_clients: int | None) -> Chain:
    bounds = {
        "zeroing": Zeroing(settings.zeroing_norm),
        "clipping": Clipping(settings.clipping_norm),
    }
    stages: list[Stage] = [bounds[name] for name in settings.aggregators[:-1]]
    if settings.quantization_bits:
        # Before the private mean's clip, so that rounding cannot take an update past it.
        stages.append(Quantization(settings.quantization_bits))
    return Chain(tuple(stages), _build_combiner(settings, num_clients))


def _build_combiner(settings: TrainingSettings, num_clients: int | None) -> Combiner:
    if settings.dp_noise_multiplier is not None:
        population = _population(num_clients, "dp_noise_multiplier")
        if settings.dp_delta * population >= 1:
            _log.warning(
                "--dp_delta=%g promises nothing among %d clients. Set it well below %g.",
                *(settings.dp_delta, population, 1 / population),
            )
        _log.info("Privacy is simulated: the noise comes from --seed, which checkpoints hold.")
        return PrivateMean(
            settings.dp_noise_multiplier, settings.dp_clip_norm, settings.dp_delta, population
        )
    return {
        "mean": Mean(),
        "median": Median(),
        "trimmed_mean": TrimmedMean(settings.byzantine_fraction),
        "krum": Krum(settings.byzantine_fraction, settings.krum_selected),
    }[settings.aggregators[-1]]


def _population(num_clients: int | None, needed_by: str) -> int:
    if num_clients is None or num_clients < 1:
        raise UsageError(
            f"{needed_by} needs num_clients, the size of the population that cohorts come from."
        )
    return num_clients
