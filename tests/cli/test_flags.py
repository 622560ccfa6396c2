"""Flags, their checks and the public names. None of this needs TensorFlow."""

import pytest

import fedtrain
from fedtrain.assembly import config
from fedtrain.assembly.config import Config
from fedtrain.cli import flags
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, options_of


def parsed(*argv):
    return Config.from_flags(flags.parse(argv, *config.SECTIONS).given)


def test_the_public_names_are_pinned():
    assert fedtrain.__all__ == [
        *("ArrayClient", "Attack", "ClientUpdate", "Combiner", "FedAvg", "FedtrainError", "STOP"),
        *("Sampler", "ServerState", "Stage", "UsageError"),
        *("checkpoint_utils", "create_process", "define_flags"),
        *("derive_rng", "derive_seed", "federated_data", "load", "optimizers", "run"),
        *("sample_cohort", "traceable", "train", "train_from_flags", "training_loops"),
    ]


def test_the_promised_flags_exist():
    promised = """
        root_output_dir exp_name experiment_name seed total_rounds rounds_per_eval clients_per_round
        train_clients_per_round client_epochs_per_round client_batch_size batch_size
        max_elements_per_client client_dropout_rate client_optimizer client_learning_rate
        server_optimizer server_learning_rate server_momentum max_ratio algorithm proximal_strength
        aggregator dp_noise_multiplier dp_clip_norm data test_data test_fraction validation_fraction
        partition num_clients client_column label_column drop_columns model rounds_per_checkpoint
        checkpoint_every_secs checkpoint_prefix keep_checkpoints on_corrupt allow_config_change
        init_from engine workers ray_address hooks best_metric early_stopping_patience
    """.split()  # noqa: SIM905
    known = {name for option in config.OPTIONS.values() for name in (option.name, *option.aliases)}
    assert set(promised) <= known


def test_no_two_parts_declare_the_same_flag():
    assert sum(len(options_of(part)) for part in config.SECTIONS) == len(config.OPTIONS)


def test_aliases_negations_and_separate_values():
    found = parsed("--batch_size", "-1", "--experiment_name=a", "--notensorboard", "--seed", "7")
    assert (found.method.local_training.batch_size, found.name) == (-1, "a")
    assert (found.hooks.tensorboard, found.run.seed) == (False, 7)


def test_later_flags_override_a_flag_file(tmp_path):
    file = tmp_path / "recipe.flags"
    file.write_text("# Adam\n--server_optimizer=adam\n--server_adam_beta_1=0.5\n--seed=1\n")
    found = parsed(f"--flagfile={file}", "--seed=2", "--server_adam_epsilon=1e-3")
    assert found.run.seed == 2
    assert found.method.server.arguments == {"beta_1": 0.5, "epsilon": 1e-3}


def test_an_optimizer_argument_may_be_a_switch_or_have_a_separate_value():
    found = parsed(
        "--server_sgd_nesterov", "--server_sgd_momentum", "0.5", "--noclient_sgd_nesterov"
    )
    assert found.method.server.arguments == {"nesterov": True, "momentum": 0.5}
    assert found.method.client.arguments == {"nesterov": False}


def test_an_optimizer_argument_overrides_only_its_namesake():
    entries = ["server_adam_beta_1=0.5", "server_adam_beta_2=0.9"]
    saved = {"server_optimizer": "adam", "optimizer_arguments": entries}
    found = Config.from_flags(saved, {"server_adam_beta_2": 0.99})
    assert found.method.server.arguments == {"beta_1": 0.5, "beta_2": 0.99}


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        ([], "digits"),
        (["--data=/some/where/heart study.csv.gz", "--model=linear"], "heart_study_linear"),
        (["--data=mnist/", "--model=a/nets.py:small", "--baseline=pooled"], "mnist_small_pooled"),
    ],
)
def test_a_run_is_named_after_its_data_and_model(argv, name):
    assert parsed(*argv).name == name


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--totl_rounds=3"], "Did you mean --total_rounds?"),
        (["--total_rounds=ten"], "--total_rounds takes a whole number, not 'ten'"),
        (["--total_rounds"], "total_rounds"),
        (["--client_learning_rate=nan"], "takes a number"),
        (["--keep_checkpoints=1"], "at least 2"),
        (["--client_dropout_rate=20"], "at most 1"),
        (["--partition=shard"], "Did you mean shards?"),
        (["--server_adam_beta_1=0.8"], "not an argument of --server_optimizer=sgd"),
        (["--exp_name=../elsewhere"], "inside --root_output_dir"),
        (["--ray_address=auto"], "needs --engine=ray"),
        (["--flagfile=no-such.flags"], "no-such.flags"),
        (["model=cnn"], "--name=value"),
    ],
)
def test_a_wrong_flag_is_explained(argv, message):
    with pytest.raises(UsageError) as caught:
        parsed(*argv)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("saved", "argv", "flag", "expected"),
    [
        ({"model": "/old/a.py:net"}, ["--model=new/a.py:net"], "model", OnChange.FREE),
        ({"model": "/old/a.py:net"}, ["--model=/old/a.py:big"], "model", OnChange.NEEDS_NEW_RUN),
        ({"model": "/old/a.py:cnn"}, ["--model=cnn"], "model", OnChange.NEEDS_NEW_RUN),
        ({"engine": "local"}, ["--engine=ray"], "engine", OnChange.FREE),
        ({"engine": "tff"}, [], "engine", OnChange.NEEDS_NEW_RUN),
        ({}, [], "rounds_per_eval", OnChange.FREE),
        ({}, ["--early_stopping_patience=2"], "rounds_per_eval", OnChange.NEEDS_CONSENT),
    ],
)
def test_what_a_change_means_can_depend_on_other_settings(saved, argv, flag, expected):
    assert parsed(*argv).to_check(saved)[flag][1] is expected
