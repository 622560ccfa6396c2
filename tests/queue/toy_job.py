"""The toy process as a program. It pauses once, before a round, until a signal or a kill."""

import argparse
import logging
import time
from pathlib import Path

from fedtrain.hooks.trackers import courier, hook
from tests.queue.waiting import PATIENCE_SECS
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
    courier._PATIENCE_SECS = hook._SECS_WHEN_INTERRUPTED = PATIENCE_SECS
    hooks = [hook.Trackers(flags.trackers)]
    toy.train(folder, ROUNDS, hooks=hooks, cohort=cohort, rounds_per_checkpoint=3)


if __name__ == "__main__":
    main()
