"""`gpuce completion`."""

from __future__ import annotations

import os

from gpuce.cli import completing
from gpuce.cli.completing.line import complete
from gpuce.cli.output import printable
from gpuce.cli.parsing import Parser, command

_LONGEST_REMARK = 70


@command("machine", "print the script for Tab in bash, zsh or fish", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    if arguments[:1] == ["--"]:
        _answer(arguments[1:] or [""])
        return 0
    parser.description = "Print the script that makes Tab complete commands, options, job ids and targets."
    parser.examples(
        'eval "$(gpuce completion bash)"   # in ~/.bashrc',
        'eval "$(gpuce completion zsh)"    # in ~/.zshrc',
        "gpuce completion fish > ~/.config/fish/completions/gpuce.fish",
    )
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    shell = parser.parse(arguments).shell
    with open(os.path.join(completing.__path__[0], f"gpuce.{shell}")) as script:
        print(script.read(), end="")
    return 0


def _answer(words: list[str]) -> None:
    """What the scripts ask at each Tab. The first line is the offer's kind, and each other a word and its remark."""
    offer = complete(words)
    print(offer.kind)
    for word, remark in offer.words.items():
        print(f"{word}\t{printable(remark)[:_LONGEST_REMARK]}")
