"""Runs the manual's examples, and checks its links and the flags that it names.

A `bash` or `python` block is run if the line before it is `<!-- test -->`. A page's blocks share
a scratch folder and a namespace. A `python` block that starts with a comment like `# hooks.py` is
saved under that name instead of run.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fedtrain.assembly.config import ESCAPED, is_open_ended
from fedtrain.assembly.own_classes import prefixes_of
from fedtrain.cli.main import SUBCOMMANDS
from tests.support import REPO, run_cli

PAGES = sorted([REPO / "README.md", *REPO.glob("docs/*.md")])
MARKED_BLOCK = re.compile(r"^<!-- test -->\n+```(bash|python)\n(.*?)^```", re.M | re.S)
REAL_DATA = ("heart_disease_uci.csv",)


def text_of(page):
    return page.read_text(encoding="utf-8")


def run_shell(code):
    """Plain fedtrain commands run in this process, which saves starting TensorFlow for each."""
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").split("\n")]
    commands = [command for command in commands if command]
    if all(command[0] == "fedtrain" for command in commands) and "--backend=jax" not in code:
        for command in commands:
            run_cli(*command[1:])
    else:
        run_bash(code)


def run_bash(code):
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
    }
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


def pages_with_examples():
    """Today's, and those of each released manual, which must go on running unchanged."""
    scripts = []
    for page in [*PAGES, *sorted(REPO.glob("tests/releases/*/manual/*.md"))]:
        code = "".join(code for _, code in MARKED_BLOCK.findall(text_of(page)))
        runs_already = code and any(code in script for script in scripts)
        if "<!-- test -->" in text_of(page) and not runs_already:
            scripts.append(code)
            marks = [pytest.mark.shared_data] if any(name in code for name in REAL_DATA) else []
            yield pytest.param(page, id=str(page.relative_to(REPO)), marks=marks)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_run(page, tmp_path, monkeypatch, request, backend):
    blocks = MARKED_BLOCK.findall(text_of(page))
    assert len(blocks) == text_of(page).count("<!-- test -->\n"), "a mark has no block after it"
    for name in REAL_DATA:
        if any(name in code for _, code in blocks):
            (tmp_path / name).symlink_to(request.getfixturevalue("shared_data") / name)
    (tmp_path / "experiments").symlink_to(REPO / "experiments")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    namespace = {"__name__": "__main__"}
    for language, code in blocks:
        if language == "bash":
            (run_bash if re.search(r"[|<>&;$*`]", code) else run_shell)(code)
        elif file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text_of(page), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist"
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            slugs = [re.sub(r"[^\w\- ]", "", name.lower()).replace(" ", "-") for name in headings]
            assert anchor in slugs, f"{path} has no heading for #{anchor}"


@pytest.fixture(scope="module")
def known_flags():
    helps = "".join(run_cli(command, "--help").stdout for command in SUBCOMMANDS)
    binaries = "".join(map(text_of, REPO.glob("experiments/**/*.py")))
    return {ESCAPED, *re.findall(r"--(\w+)", helps), *re.findall(r'"-*(\w+)"', binaries)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_flags_exist(page, known_flags):
    """Ours are told from other programs' by their underscores. A page may define its own."""
    text = text_of(page)
    known = known_flags | set(re.findall(r"DEFINE_\w+\(\s*.(\w+)", text))
    own = tuple(prefix for name in re.findall(r"class (\w+)", text) for prefix in prefixes_of(name))
    assert not [
        name
        for name in re.findall(r"(?<![\w-])--([a-z]+(?:_[a-z0-9]+)+)(?![\w<*])", text)
        if name not in known and name.removeprefix("no") not in known
        if not is_open_ended(name.removeprefix("no")) and not name.startswith(own)
    ]
