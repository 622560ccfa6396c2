"""docs/flags.md lists every flag. `python -m tests.cli.test_flag_tables` rewrites its tables."""

import re

from fedtrain.assembly import config, trained
from fedtrain.cli import evaluate, export, status
from fedtrain.core.settings import OnChange, Section, options_of, text_of
from tests.support import REPO

PAGE = REPO / "docs" / "flags.md"
TABLES = re.compile(r"(?<=<!-- tables: )(\w+) -->\n.*?(?=<!-- end -->)", re.S)
ON_CHANGE = {
    OnChange.FREE: "free",
    OnChange.NEEDS_CONSENT: "consent",
    OnChange.NEEDS_NEW_RUN: "new",
}
COMMANDS = {
    "all three": trained.ModelChoice,
    "export": export.ExportSettings,
    "evaluate": evaluate.EvaluateSettings,
    "evaluate, predict": trained.ReadingSettings,
    "evaluate, status, verify": status.OutputSettings,
}


def row(option, last_cell):
    names = ", ".join(f"`--{name}`" for name in (option.name, *option.aliases))
    default = text_of(option.default)
    text = option.help + (f" One of: {', '.join(option.choices)}." if option.choices else "")
    text = re.sub(r"--[a-z0-9_<|>]+(=[\w.]*\w)?|\S+:\w+", r"`\g<0>`", text).replace("|", r"\|")
    return f"| {names} | {default and f'`{default}`'} | {text} | {last_cell} |\n"


def tables(kind):
    head = "| Flag | Default | Meaning | {} |\n|---|---|---|---|\n"
    if kind == "others":
        return head.format("Commands") + "".join(
            row(option, commands)
            for commands, part in COMMANDS.items()
            for option in options_of(part).values()
        )
    return "\n".join(
        f"### {re.split('[.:]', Section.of(part).title)[0]}\n\n{head.format('Change')}"
        + "".join(row(o, ON_CHANGE[o.on_change]) for o in options_of(part).values())
        for part in config.SECTIONS
    )


def renewed(text):
    return TABLES.sub(lambda found: f"{found[1]} -->\n{tables(found[1])}", text)


def test_the_manual_has_each_flag_with_its_default_help_and_policy():
    text = PAGE.read_text(encoding="utf-8")
    assert text.count("\n| `--") > len(config.OPTIONS)
    assert text == renewed(text), __doc__


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
