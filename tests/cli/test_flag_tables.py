"""docs/flags.md lists every command's flags. `python -m tests.cli.test_flag_tables` rewrites it."""

import contextlib
import importlib
import re
from unittest import mock

import pytest

from fedtrain.assembly import config
from fedtrain.cli import flags
from fedtrain.cli.main import SUBCOMMANDS
from fedtrain.core.settings import OnChange, Section, options_of, text_of
from tests.support import REPO, run_cli

PAGE = REPO / "docs" / "flags.md"
GENERATED = re.compile(r"(?<=<!-- generated: )(\w+) -->\n.*?(?=<!-- end -->)", re.S)
ON_CHANGE = {
    OnChange.FREE: "free",
    OnChange.NEEDS_CONSENT: "consent",
    OnChange.NEEDS_NEW_RUN: "new",
}
# Code that is marked already, a flag, a file.py:name, or a path with a part to fill in.
CODE = re.compile(r"`[^`]*`|(--[a-z0-9_<|>]+(=[\w.,=+]*\w)?|[\w.]+:\w+|<\w+>/<\w+>)")


def declared_by(command):
    """Returns the usage text and the settings classes that the command's own --help shows."""
    with (
        mock.patch.object(flags, "help_text", return_value="") as shown,
        contextlib.redirect_stdout(None),
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(f"fedtrain.cli.{command}").main(["--help"])
    return shown.call_args.args


def marked_up(text):
    return CODE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def link(command):
    return f"[`{command}`](#fedtrain-{command})"


def table(options, with_policy=False):
    rows = [["Flag", "Default", "Meaning", "Change"], ["---"] * 4]
    for option in options:
        names = ", ".join(f"`--{name}`" for name in (option.name, *option.aliases))
        default = text_of(option.default)
        text = option.help + (f" One of: {', '.join(option.choices)}." if option.choices else "")
        text = marked_up(text).replace("|", r"\|")
        rows.append([names, default and f"`{default}`", text, ON_CHANGE[option.on_change]])
    return "\n".join(f"| {' | '.join(row if with_policy else row[:3])} |" for row in rows)


def section(command, first_taker):
    """A flag that several commands take is described under the first, and named by the others."""
    usage, classes = declared_by(command)
    synopsis, _, description = usage.partition("\n\n")
    parts = [f"## fedtrain {command}", f"```text\n{synopsis}\n```", marked_up(description)]
    if command == "train":
        first_taker |= dict.fromkeys(config.OPTIONS.values(), command)
        for part in classes:
            title = re.split("[.:]", Section.of(part).title)[0]
            parts += [f"### {title}", table(options_of(part).values(), with_policy=True)]
        return parts
    by_taker = {}
    for option in options_of(*classes).values():
        by_taker.setdefault(first_taker.setdefault(option, command), []).append(option)
    own = by_taker.pop(command, [])
    parts += [table(own)] if own else []
    for taker, shared in by_taker.items():
        names = ", ".join(f"`--{option.name}`" for option in shared)
        if len(shared) == len(config.OPTIONS):
            parts.append(f"It takes every flag of {link(taker)}.")
        else:
            parts.append(f"It shares {names} with {link(taker)}.")
    return parts


def generated(kind):
    if kind == "commands":
        rows = "".join(f"| {link(name)} | {summary} |\n" for name, summary in SUBCOMMANDS.items())
        return f"| Command | Use it to |\n|---|---|\n{rows}"
    first_taker = {}
    return "".join(f"\n{part}\n" for name in SUBCOMMANDS for part in section(name, first_taker))


def renewed(text):
    return GENERATED.sub(lambda found: f"{found[1]} -->\n{generated(found[1])}", text)


def test_the_manual_has_each_flag_with_its_default_help_and_policy():
    text = PAGE.read_text(encoding="utf-8")
    assert text.count("\n| `--") > len(config.OPTIONS)
    assert text == renewed(text), __doc__


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_a_commands_section_has_the_flags_that_its_help_prints(command):
    text = PAGE.read_text(encoding="utf-8").partition(f"\n## fedtrain {command}\n")[2]
    text = text.partition("\n## ")[0]
    listed = set(re.findall(r"`--(\w+)`", text))
    listed |= config.OPTIONS.keys() if "every flag of [`train`]" in text else set()
    printed = set(re.findall(r"^  --(\w+)", run_cli(command, "--help").stdout, re.M))
    assert printed
    assert printed <= listed


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
