"""Prints docs/flags.md from the option table. `make docs` writes it."""

import re
import subprocess
import sys

import torch  # noqa: F401, it loads the libraries that _core needs

from farspan import _core

INTRODUCTION = """\
# Flags

<!-- Generated from src/frontends/cli/option_table.cpp by `make docs`. -->

`farspan COMMAND --help` lists one command's flags. The commands in these tables also take
`--config FILE`, a TOML file whose keys are the flags' names; a flag wins over the file.

| Note | Meaning |
|---|---|
| edge | The edge sends it to its cloud, so `farspan cloud` does not take it. |
| shared | A coordinator sets it for all its sites, which may leave it out. |
| resume | It decides the result, so a [resumed run](checkpoints.md) must keep it. |
"""
OTHER_COMMANDS = ("export", "report", "keygen", "doctor")


def cell(text: str) -> str:
    return re.sub(r"--[a-z-]+( \d)?", r"`\g<0>`", text).replace("|", r"\|")


def tables() -> str:
    sections: dict[str, list[str]] = {}
    for name, form, section, text, default, commands, sent, shared, fixed in _core.option_table():
        meaning, _, computed = text.partition(" (default: ")
        flag = f"--{name} {form}".strip().replace("|", r"\|")
        notes = ["edge"] * sent + ["shared"] * shared + ["resume"] * fixed
        cells = [
            f"`{flag}`",
            cell(meaning),
            cell(computed.removesuffix(")") or default.strip('"')),
            ", ".join(commands),
            ", ".join(notes),
        ]
        sections.setdefault(section, []).append(f"| {' | '.join(cells)} |\n")
    header = "| Flag | Meaning | Default | Commands | Note |\n|---|---|---|---|---|\n"
    return "".join(f"\n## {title}\n\n{header}{''.join(rows)}" for title, rows in sections.items())


def help_of(command: str) -> str:
    words = [sys.executable, "-m", "farspan", command, "--help"]
    text = subprocess.check_output(words, text=True)
    return f"\n## farspan {command}\n\n```text\n{text.strip()}\n```\n"


if __name__ == "__main__":
    print(INTRODUCTION + tables() + "".join(map(help_of, OTHER_COMMANDS)), end="")
