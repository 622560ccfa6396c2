"""What a run says when it diverges: the warnings, and participation.csv."""

import logging
import re

import numpy as np
import pytest

from fedtrain.hooks.divergence import Divergence
from tests.results.support import read_table
from tests.support import read_results, run_cli


@pytest.fixture
def warnings_of(caplog):
    """Gives the hook rounds of losses by client, with None for NaN. Returns the first lines."""

    def play(rounds, untrained=None):
        hook = Divergence()
        hook(None, {} if untrained is None else {"eval/loss": untrained}, 0)
        for round_num, losses in enumerate(rounds, 1):
            metrics = {
                "sampled_clients": list(losses),
                "client_losses": list(losses.values()),
                "client_reasons": ["non_finite" if x is None else None for x in losses.values()],
            }
            hook(None, metrics, round_num)
        return [record.getMessage().partition("\n")[0] for record in caplog.records]

    with caplog.at_level(logging.WARNING, "fedtrain"):
        yield play


def test_a_client_that_always_gives_nan_is_named_ever_more_rarely(warnings_of):
    start = "left out for NaN or infinity in training: client 'b'."
    assert warnings_of([{"a": 1.0, "b": None}] * 500) == [
        f"Round 1: {start}",
        f"Round 10: {start} That makes 10 such rounds.",
        f"Round 100: {start} That makes 100 such rounds.",
    ]


def test_a_crowd_of_culprits_does_not_flood_the_log(warnings_of):
    rounds = [{f"{r}-{c}": 1e9 * (c + 1) for c in range(50)} for r in range(999)]
    lines = warnings_of([{"a": 2.0}, *rounds])
    assert len(lines) == 7
    assert lines[0] == (
        "Round 2: the training loss has exploded from about 2: client '0-49' (5e+10), "
        "client '0-48' (4.9e+10), client '0-47' (4.8e+10) and 47 more."
    )


@pytest.mark.parametrize(
    ("rounds", "untrained"),
    [
        ([{"a": 4e10, "b": 9e11}, {"a": 1e3, "b": 8e11}], 5e11),  # Prices, not standardised.
        ([{"a": 1e-5, "b": 1e-5, "c": 9.0}], 1e-5),  # A trained model meets a new client.
        ([{"a": 2.3}, {"a": 1e-6, "b": 1e-6, "c": 40.0}], None),
    ],
)
def test_large_or_uneven_losses_alone_are_no_explosion(warnings_of, rounds, untrained):
    assert warnings_of(rounds, untrained) == []


def test_everyone_exploding_in_round_1_is_judged_by_the_untrained_model(warnings_of):
    (line,) = warnings_of([{"a": 1e8, "b": -1e9}], untrained=2.3)
    assert line.endswith("from about 2.3: client 'b' (-1e+09), client 'a' (1e+08).")


def test_a_loss_that_belongs_to_no_client_is_watched_too(caplog):
    hook = Divergence()
    for round_num, loss in enumerate([2.0, 1e7, 1e9], 1):
        hook(None, {"loss": loss}, round_num)
    (warning,) = caplog.messages
    assert warning.startswith("Round 2: the training loss has exploded from about 2: 1e+07 overall")


def twenty_sites(folder):
    """The features of the site 13 are of a huge scale."""
    rng = np.random.default_rng(0)
    x, client = rng.normal(size=(500, 4)).astype("float32"), np.arange(500) // 25
    y = (x[:, 0] > 0).astype(int)
    x[client == 13] *= 1e4
    np.savez(folder / "sites.npz", x=x, y=np.where(client == 13, 1 - y, y), client=client)
    return (
        *("train", f"--data={folder}/sites.npz", f"--root_output_dir={folder}", "--model=linear"),
        *("--clients_per_round=20", "--client_batch_size=5", "--client_dropout_rate=0.1"),
    )


def explosions(log):
    return re.findall(r"Round \d+: the training loss has exploded.*", log)


def read_participation(run):
    return read_table(run / "participation.csv")


@pytest.mark.slow
def test_a_client_of_a_huge_scale_is_named_and_a_resumed_run_says_the_same(backend, tmp_path):
    command = twenty_sites(tmp_path)
    log = run_cli(*command, "--total_rounds=12", "--exp_name=unbroken").stderr
    assert re.fullmatch(r"Round 1: .*: client '13' \([^)]*\)\.", explosions(log)[0])
    assert len(explosions(log)) <= 6

    rows = read_participation(tmp_path / "unbroken")
    assert list(rows[0]) == ["round", "client_id", "finished", "loss", "update_norm", "reason"]
    assert {(row["finished"], row["reason"]) for row in rows} == {("1", ""), ("0", "dropped")}
    assert not any(row["loss"] or row["update_norm"] for row in rows if row["reason"])
    for result in read_results(tmp_path / "unbroken")[1:]:
        own = [row for row in rows if row["round"] == result["round"] and not row["reason"]]
        mean = np.mean([float(row["loss"]) for row in own])  # Their sizes are equal.
        assert float(result["train/loss"]) == pytest.approx(mean, rel=1e-5)
        assert float(result["train/update_norm"]) > 0
    first = [row for row in rows if row["round"] == "1" and not row["reason"]]
    assert max(first, key=lambda row: float(row["update_norm"]))["client_id"] == "13"

    logs = [run_cli(*command, f"--total_rounds={n}", "--exp_name=broken").stderr for n in (3, 12)]
    assert explosions("".join(logs)) == explosions(log)
    assert read_participation(tmp_path / "broken") == rows
    assert read_results(tmp_path / "broken") == read_results(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["none", "alone"])
def test_a_client_left_out_for_nan_is_named(backend, tmp_path, baseline):
    flags = "--total_rounds=2", "--exp_name=run", "--client_learning_rate=1e32"
    log = run_cli(*twenty_sites(tmp_path), *flags, f"--baseline={baseline}").stderr
    assert "Round 1: left out for NaN or infinity in training: client '13'." in log
    first = [row for row in read_participation(tmp_path / "run") if row["round"] == "1"]
    assert [row["client_id"] for row in first if row["reason"] == "non_finite"] == ["13"]
    assert all(row["loss"] for row in first if not row["reason"])
