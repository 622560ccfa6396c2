"""Starting a run again with the same settings, or with others."""

import dataclasses

import numpy as np
import pytest

import fedtrain
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.loop.views import View
from tests.recovery import toy
from tests.recovery.restarts import refused, rounds_trained
from tests.support import snapshot


def test_a_finished_run_started_again_changes_nothing(run):
    first = toy.train(run, 4)
    before, modified = snapshot(run), (run / "results.csv").stat().st_mtime_ns
    again = toy.train(run, 4, cohort=None, hooks=[lambda *_: pytest.fail("a round ran")])
    assert again["weights"].tobytes() == first["weights"].tobytes()
    assert snapshot(run) == before and (run / "results.csv").stat().st_mtime_ns == modified


def test_fewer_rounds_than_are_done_is_refused(run):
    toy.train(run, 4)
    refused(run, UsageError, "already past --total_rounds=3", rounds=3)


def config(workers=1, rate=0.1, optimizer="sgd"):
    return {
        "workers": (workers, OnChange.FREE),
        "rate": (rate, OnChange.NEEDS_CONSENT),
        "optimizer": (optimizer, OnChange.NEEDS_NEW_RUN),
    }


def test_changed_settings(run):
    toy.train(run, 2, config=config())
    assert rounds_trained(run, 3, config=config(workers=2)) == [3]
    refused(
        run, UsageError, r"(?s)rate: 0.1 before, 0.2 now.*--allow_config", config=config(2, 0.2)
    )
    other = {"config": config(optimizer="adam"), "allow_config_change": True}
    refused(run, UsageError, r"(?s)'sgd' before, 'adam' now.*--init_from", **other)

    toy.train(run, 4, config=config(rate=0.2), allow_config_change=True)
    toy.train(run, 5, config=config(rate=0.2))
    changes = [e for e in load_checkpoint(run).events if e["kind"] == "settings_changed"]
    assert [(e["round"], e["detail"]) for e in changes] == [(3, "rate: 0.1 before, 0.2 now")]


def test_another_environment_gets_a_notice_and_saved_assets_win(run, log):
    toy.train(run, 2, environment={"cpu": "zen4"}, assets={"vocabulary": ["a", "b"]})
    toy.train(run, 3, environment={"cpu": "m3"}, assets={"vocabulary": ["rebuilt"]})
    assert log.text.count("cpu was zen4, is m3") == 1
    assert load_checkpoint(run).assets == {"vocabulary": ["a", "b"]}


def test_a_finished_run_keeps_the_settings_that_it_was_trained_with(run, log):
    seen = []

    class Settings(View):
        def start(self, folder, checkpoint):
            seen.append(checkpoint.config["rate"])

    toy.train(run, 2, config=config())
    toy.train(run, 2, config=config(rate=0.2), allow_config_change=True, views=[Settings()])
    assert seen == [0.1] and "have no effect" in log.text


@dataclasses.dataclass
class Counting:
    """Adds one to its weight, and to each slot of its optimizer."""

    slots: tuple

    def initialize(self):
        return ServerState(ModelWeights({"w": np.zeros(1)}, {}), dict.fromkeys(self.slots, 0))

    def next(self, state, _):
        model = ModelWeights({"w": state.model.trainable["w"] + 1}, {})
        return ServerState(model, {n: state.optimizer_state[n] + 1 for n in self.slots}), {}


@pytest.mark.parametrize(
    ("slots", "expected"), [(("a",), {"a": 3}), (("a", "b"), {"a": 1, "b": 1})]
)
def test_optimizer_slots_start_afresh_only_if_new_settings_need_others(run, log, slots, expected):
    fedtrain.run(Counting(("a",)), int, 2, run, config=config())
    changed = {"config": config(rate=0.2), "allow_config_change": True}
    state = fedtrain.run(Counting(slots), int, 3, run, **changed)
    assert (state.model.trainable["w"], state.optimizer_state) == (3, expected)
    assert ("start afresh" in log.text) == (len(slots) == 2)
