"""Options and tables that the benchmarks share."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from experiments.benchmark.environments import default_cache
from fedtrain.core.machine import processor_name, usable_cores


def add_subset_option(parser: argparse.ArgumentParser, name: str, known: Collection[str]) -> None:
    def subset(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {','.join(known)}")
        return [item for item in known if item in text.split(",")]

    parser.add_argument(name, type=subset, default=list(known), help=f"some of {','.join(known)}")


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=lambda text: Path(text).expanduser().resolve(),
        default=default_cache(),
        help="where the peers are installed (default: %(default)s)",
    )


def add_rounds_option(parser: argparse.ArgumentParser) -> None:
    def rounds(text: str) -> int:
        if int(text) < 3:
            raise argparse.ArgumentTypeError("the first round is left out, so give at least 3")
        return int(text)

    parser.add_argument("--rounds", type=rounds, help="rounds in each run, for a quick trial")


def parse_with_flags(
    parser: argparse.ArgumentParser,
) -> tuple[argparse.Namespace, dict[str, object]]:
    """Also returns the flags that the parser does not know, which are for `fedtrain train`."""
    options, others = parser.parse_known_args()
    if malformed := [word for word in others if not word.startswith("--") or "=" not in word]:
        parser.error(f"write {malformed[0]} as --name=value")
    return options, {word[2:].split("=")[0]: word.partition("=")[2] for word in others}


def machine() -> str:
    return f"{usable_cores()} cores of {processor_name()}"


def with_quartiles(secs: Sequence[float]) -> str:
    low, median, high = np.percentile(secs, [25, 50, 75])
    return f"{median:.3g} ({low:.3g} to {high:.3g})"


def ratio_with_spread(secs: Sequence[float], baseline_secs: Sequence[float]) -> str:
    """The ratio of medians. Its range sets one side's lower quartile against the other's upper."""
    low, median, high = np.percentile(secs, [25, 50, 75]) / np.percentile(
        baseline_secs, [75, 50, 25]
    )
    return f"{median:.3g} ({low:.3g} to {high:.3g})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints Markdown whose columns also line up on a terminal."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
