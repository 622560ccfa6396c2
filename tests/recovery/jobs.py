"""What the forked processes of forks.py do."""

import itertools
import json
import os
import resource
import signal
import sys
import time

from fedtrain.storage import staging
from fedtrain.storage.folder import open_folder
from tests.recovery import toy

_FILE_OPERATIONS = ("open", "write", "fsync", "rename", "mkdir", "unlink", "rmdir", "link")


def say(text):
    print(text, file=sys.stderr, flush=True)


def train(folder, rounds, **options):
    say("started")
    toy.train(folder, rounds, **options)


def pause(folder, rounds, at, place, gate=None, in_place=False, **options):
    """Waits in round `at`, in `next` or in a hook, until the file `gate` exists."""

    def wait(now):
        if now:
            say("paused")
            while not (gate and os.path.exists(gate)):
                time.sleep(0.002)

    class Pausing(toy.InPlaceToy if in_place else toy.Toy):
        def halfway(self, noise):
            wait(place == "next" and noise == toy.noise(at))

        def next(self, state, noise):
            if not in_place:
                self.halfway(noise)
            return super().next(state, noise)

    def hook(state, metrics, round_num):
        wait(place == "hook" and round_num == at)

    toy.train(folder, rounds, Pausing(), [hook], **options)


def leave_a_worker_behind(folder, gate):
    def hook(state, metrics, round_num):
        if round_num == 2:
            ours, theirs = os.pipe()
            if os.fork() == 0:
                os.write(theirs, b"started")  # By now `fork` has run its handlers.
                deadline = time.monotonic() + 60
                while not os.path.exists(gate) and time.monotonic() < deadline:
                    time.sleep(0.01)
                os._exit(0)
            os.read(ours, 1)
            _die()

    toy.train(folder, 5, hooks=[hook])


def run_out_of_space(folder, rounds, at, size):
    """From round `at` the system refuses files as large as the state's."""

    def cohort(round_num):
        if round_num == at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        return toy.noise(round_num)

    toy.train(folder, rounds, toy.Toy(size), cohort=cohort, rounds_per_checkpoint=at)


def crash_at_operation(folder, rounds, number, **options):
    """Is killed just before its `number`th file operation, or halfway through it if a write."""
    count = itertools.count()

    def counting(name, operation):
        def counted(*args, **kwargs):
            if next(count) == number:
                if name == "write":
                    operation(args[0], args[1][: len(args[1]) // 2])
                say(f"crashed at {name}")
                _die()
            return operation(*args, **kwargs)

        return counted

    for name in _FILE_OPERATIONS:
        setattr(os, name, counting(name, getattr(os, name)))
    toy.train(folder, rounds, **options)


def crash_at_request(folder, rounds, number, **options):
    """Is killed just before its `number`th request that would change the bucket."""
    import s3fs

    count, call = itertools.count(), s3fs.S3FileSystem._call_s3

    async def counted(self, method, *args, **kwargs):
        if not method.startswith(("get", "head", "list")) and next(count) == number:
            say(f"crashed at {method}")
            _die()
        return await call(self, method, *args, **kwargs)

    s3fs.S3FileSystem._call_s3 = counted
    toy.train(folder, rounds, **options)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def command(directory, words, interruption=None):
    """Runs `fedtrain *words`. The hook of histories.py reads when to send it which signal."""
    from fedtrain.cli.main import run_command

    os.chdir(directory)
    os.environ["INTERRUPTION"] = json.dumps(interruption)
    sys.exit(run_command(words))


def rare_changes(directory, words, interruption=None):
    from tests.recovery import histories

    os.chdir(directory)
    os.environ["INTERRUPTION"] = json.dumps(interruption)
    flags = dict(word.removeprefix("--").split("=") for word in words)
    histories.train_toy(**{name: int(text) for name, text in flags.items()})


def crash_while_replacing(folder, names, number):
    """Is killed before its `number`th rename or deletion."""
    count = itertools.count()

    def counting(operation):
        return lambda *args, **kwargs: (
            _die() if next(count) == number else operation(*args, **kwargs)
        )

    os.rename, os.unlink = counting(os.rename), counting(os.unlink)
    staging.replace_together(open_folder(folder), dict.fromkeys(names, b"new"))
