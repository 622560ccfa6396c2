"""The toy process as a program. It pauses once, before a round, until a signal or a kill."""

import argparse
import logging
import time
from pathlib import Path

from fedtrain.hooks.trackers.hook import Trackers
from tests.queue.waiting import Patient
from tests.recovery import toy

PAUSE_AT, ROUNDS = 5, 7


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--cell", default="")
    parser.add_argument("--trackers", nargs="*", default=[])
    flags = parser.parse_args()
    folder = flags.folder + flags.cell
    mark = Path(f"{folder}.paused")

    def cohort(round_num):
        if round_num == PAUSE_AT and not mark.exists():
            mark.touch()
            while True:
                time.sleep(0.05)
        return toy.noise(round_num)

    logging.basicConfig(level=logging.INFO)
    hooks = [Patient(), Trackers(flags.trackers)]
    toy.train(folder, ROUNDS, hooks=hooks, cohort=cohort, rounds_per_checkpoint=3)


if __name__ == "__main__":
    main()
