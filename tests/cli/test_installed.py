"""fedtrain as a user installs it, and the commands that must start without TensorFlow."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import fedtrain
from fedtrain.cli.main import SUBCOMMANDS
from tests.support import REPO, read_results

OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of what a build needs, so that the checkout gets no build files."""
    folder = tmp_path / "source"
    shutil.copytree(REPO / "fedtrain", folder / "fedtrain")
    for name in ("setup.py", "pyproject.toml", "README.md", "BUILD", ".gitignore"):
        shutil.copy(REPO / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Source", cwd=folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir=dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_trains_the_digits_on_each_backend(package, source, tmp_path):
    # The new environment borrows this one's libraries, but not its link to the checkout.
    venv.create(home := tmp_path / "environment", symlinks=True)
    (libraries,) = home.glob("lib/python*/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source), cwd=home)
    shutil.rmtree(source)

    found = run(python, "-c", "import fedtrain; print(fedtrain.__file__)", cwd=tmp_path)
    assert Path(found.strip()).parent == libraries / "fedtrain"
    assert files_in(libraries / "fedtrain") == files_in(REPO / "fedtrain")
    for backend, flags in (("tensorflow", []), ("jax", ["--backend=jax"])):
        (folder := tmp_path / backend).mkdir()
        run(home / "bin" / "fedtrain", "train", *flags, cwd=folder)
        assert fedtrain.load(folder / "runs" / "digits").settings["backend"] == backend
        assert float(read_results(folder / "runs" / "digits")[-1]["eval/accuracy"]) >= 0.93


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in files if not path.name.startswith(".")}


@pytest.mark.slow
def test_help_status_verify_and_report_never_load_tensorflow(study, tmp_path):
    commands = [["--help"], *([name, "--help"] for name in SUBCOMMANDS)]
    commands += [["status", str(study)], ["verify", str(study)]]
    commands += [["report", str(study), f"--output={tmp_path}/report.html"]]
    program = f"""
import sys
import fedtrain
from fedtrain.cli.main import run_command

fedtrain.run, fedtrain.train
for command in {commands!r}:
    assert run_command(command) == 0, command
    assert not {{"tensorflow", "jax", "keras"}} & sys.modules.keys(), command
"""
    assert "--client_learning_rate" in run(sys.executable, "-c", program, cwd=REPO)
