import dataclasses

import numpy as np
import pytest

import fedtrain
from fedtrain.assembly.warm_start import WarmStart
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.checkpoint.settings import WarmStartSettings
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange
from fedtrain.core.state import ModelWeights, ServerState
from tests.recovery import toy
from tests.support import snapshot

SHAPES = {"body/kernel": (2, 3), "head/kernel": (3, 2)}


@dataclasses.dataclass
class Momentum:
    """Its rate falls with the state's round, as a schedule's does."""

    shapes: dict = dataclasses.field(default_factory=lambda: SHAPES)
    frozen: tuple = ()

    def initialize(self):
        weights = {name: np.ones(shape, np.float32) for name, shape in self.shapes.items()}
        frozen = {name: weights.pop(name) for name in self.frozen}
        slots = {"accumulator": [np.zeros_like(weight) for weight in weights.values()]}
        return ServerState(ModelWeights(weights, frozen), slots)

    def next(self, state, _):
        pairs = zip(
            state.optimizer_state["accumulator"], state.model.trainable.values(), strict=True
        )
        slots = [0.9 * slot + weight * len(weight) for slot, weight in pairs]
        rate = 0.1 / (1 + state.round_num)
        weights = {
            name: weight - rate * slot
            for (name, weight), slot in zip(state.model.trainable.items(), slots, strict=True)
        }
        model = ModelWeights(weights, state.model.non_trainable)
        new = ServerState(model, {"accumulator": slots}, round_num=state.round_num + 1)
        return new, {"rate": rate}


def config(**values):
    return {name: (value, OnChange.NEEDS_CONSENT) for name, value in values.items()}


@pytest.fixture
def source(tmp_path):
    settings = config(
        server_optimizer="sgd", server_momentum=0.9, server_lr_schedule="cosine", seed=1
    )
    folder = tmp_path / "source"
    fedtrain.run(
        Momentum(),
        int,
        4,
        folder,
        rounds_per_checkpoint=2,
        config=settings,
        assets={"words": ["a"]},
    )
    return folder


def warm(source, **flags):
    return WarmStart(WarmStartSettings(str(source), **flags))


def begin(run, source, process=None, rounds=0, settings=None, **flags):
    start = warm(source, **flags).apply
    return fedtrain.run(process or Momentum(), int, rounds, run, warm_start=start, config=settings)


def flat(arrays):
    return [array.tolist() for array in (arrays.values() if isinstance(arrays, dict) else arrays)]


def test_weights_alone_from_a_run_or_a_checkpoint(source, tmp_path):
    before = snapshot(source)
    for round_num, location in [(4, source), (2, source / "ckpt_000002")]:
        state = begin(tmp_path / str(round_num), location)
        saved = load_checkpoint(source, round_num).state
        assert flat(state.model.trainable) == flat(saved.model.trainable)
        assert not np.any(state.optimizer_state["accumulator"][0]) and state.round_num == 0
    assert load_checkpoint(tmp_path / "4").events[0]["kind"] == "warm_start"
    assert warm(source).assets == {"words": ["a"]}
    assert snapshot(source) == before


def test_keeping_everything_goes_on_as_the_source_would_have(source, run):
    state = begin(run, source, rounds=7, init_keep=("optimizer", "schedule", "metrics"))
    unbroken = fedtrain.run(Momentum(), int, 7)
    assert flat(state.model.trainable) == flat(unbroken.model.trainable)
    assert [row["round"] for row in toy.table(run)] == list("01234567")
    assert load_checkpoint(run).elapsed_secs > load_checkpoint(source).elapsed_secs


@pytest.mark.parametrize("part", ["optimizer", "schedule", "metrics"])
def test_what_is_not_kept_is_reset(source, run, part):
    begin(run, source, rounds=5, init_keep=(part,))
    first = load_checkpoint(run, 4 if part == "metrics" else 0)
    assert np.any(first.state.optimizer_state["accumulator"][0]) == (part == "optimizer")
    assert first.state.round_num == (4 if part == "schedule" else 0)
    assert len(first.rows) == (5 if part == "metrics" else 1)
    assert (first.elapsed_secs > 0) == (part == "metrics")


def test_the_settings_of_what_is_kept_are_inherited(source):
    assert warm(source).inherited_settings == {}
    assert warm(source, init_keep=("schedule",)).inherited_settings == {
        "server_lr_schedule": "cosine"
    }
    assert warm(source, init_keep=("optimizer",)).inherited_settings == {
        "server_optimizer": "sgd",
        "server_momentum": 0.9,
    }


def test_it_is_ignored_once_the_run_has_checkpoints(source, run):
    begin(run, source, rounds=2)
    fedtrain.run(Momentum(), int, 3, run, warm_start=lambda _: pytest.fail("started again"))
    assert [event["kind"] for event in load_checkpoint(run).events] == ["warm_start", "restart"]


def test_strict_refuses_and_partial_reports(source, run, log):
    process = Momentum({"stem/kernel": (1,), "head/kernel": (3, 5), "trunk/kernel": (2, 3)})
    with pytest.raises(UsageError) as refusal:
        begin(run, source, process)
    for line in [
        "missing: trunk/kernel [2, 3]",
        "mis-shaped: head/kernel is [3, 2] there, [3, 5] here",
        "unexpected: body/kernel [2, 3]",
    ]:
        assert line in str(refusal.value)
    assert not run.exists()

    flags = {"init_rename": (r"^body/(\w+)=trunk/\1",), "init_keep": ("optimizer",)}
    with pytest.raises(UsageError, match="--noinit_strict"):
        begin(run, source, process, **flags)
    state, saved = (
        begin(run, source, process, init_strict=False, **flags),
        load_checkpoint(source).state,
    )
    assert "missing: stem/kernel" in log.text and "1 of 3 weights" in log.text
    fresh = process.initialize()
    assert flat(state.model.trainable) == [
        *flat(fresh.model.trainable)[:2],
        flat(saved.model.trainable)[0],
    ]
    assert flat(state.optimizer_state["accumulator"]) == [
        *flat(fresh.optimizer_state["accumulator"])[:2],
        flat(saved.optimizer_state["accumulator"])[0],
    ]


def test_a_layer_may_be_frozen_for_the_new_run(source, run):
    state = begin(run, source, Momentum(frozen=("body/kernel",)), init_keep=("optimizer",))
    saved = load_checkpoint(source).state
    assert flat(state.model.non_trainable) == flat(saved.model.trainable)[:1]
    assert (
        flat(state.optimizer_state["accumulator"]) == flat(saved.optimizer_state["accumulator"])[1:]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_rename": ("tail=head",)}, "matches none"),
        ({"init_rename": ("body=head",)}, "gives both"),
        ({"init_rename": ("body",)}, "not PATTERN=REPLACEMENT"),
        ({"init_rename": ("(=x",)}, "not PATTERN=REPLACEMENT"),
        ({"init_keep": ("everything",)}, "any of optimizer, schedule, metrics"),
        ({"init_keep": ("metrics",), "rounds": 4}, "must be above"),
        ({"init_keep": ("optimizer",), "settings": config(server_optimizer="adam")}, "sgd there"),
        ({"init_strict": False, "process": Momentum({"other": (1,)})}, "does not fit"),
    ],
)
def test_mistakes(source, run, options, message):
    with pytest.raises(UsageError, match=message):
        begin(run, source, **options)
    assert not run.exists()


def test_sources_that_will_not_do(tmp_path):
    toy.train(tmp_path / "toy", 0)
    (tmp_path / "text.keras").write_text("not a model")
    for name, message in [
        ("absent", "--init_from takes a run"),
        ("absent.weights.h5", "Cannot read"),
        ("text.keras", "Cannot read"),
        ("toy", "have no names"),
    ]:
        with pytest.raises(UsageError, match=message):
            warm(tmp_path / name)


def keras_model(encoder="encoder", classes=3):
    import keras

    layers = keras.layers
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)])
    model = keras.Sequential(
        [
            keras.Input((2, 4)),
            layers.LSTM(4, name=encoder),
            inner,
            layers.Dense(4),
            layers.Dense(classes),
        ]
    )
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.fixture(params=["model.keras", "model.weights.h5"])
def keras_file(request, tmp_path, backend):
    """A file whose layers got other automatic names than a new model's will, and its weights."""
    keras_model()
    model, rng = keras_model(), np.random.default_rng(0)
    model.set_weights([rng.random(weight.shape) for weight in model.get_weights()])
    model.optimizer.build(model.trainable_weights)
    path = tmp_path / request.param
    model.save(path) if path.suffix == ".keras" else model.save_weights(path)
    return path, model.get_weights()


def weights_after_start(path, model_fn, **flags):
    from fedtrain.checkpoint.contents import Checkpoint
    from fedtrain.models.building import build_model, weights_of

    model = build_model(model_fn, seed=5)
    begun = warm(path, **flags).apply(Checkpoint(ServerState(weights_of(model), {})), model_fn)
    begun.state.model.assign_weights_to(model)
    return model.get_weights()


def test_keras_files(keras_file):
    path, weights = keras_file
    assert flat(weights_after_start(path, keras_model)) == flat(weights)

    def other():
        return keras_model(encoder="backbone", classes=5)

    with pytest.raises(
        UsageError, match=r"(?s)missing: backbone/.*mis-shaped.*unexpected: encoder/"
    ):
        weights_after_start(path, other)
    partial = weights_after_start(path, other, init_strict=False, init_rename=("encoder=backbone",))
    assert flat(partial[:-2]) == flat(weights[:-2]) and not partial[-1].any()
    with pytest.raises(UsageError, match="weights alone"):
        warm(path, init_keep=("optimizer",))
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(UsageError, match=r"Cannot read.*whole file"):
        warm(path)
