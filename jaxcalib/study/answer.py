"""What a command gives back."""

from typing import Any, NamedTuple


class Answer(NamedTuple):
    """`figures` are printed with --json, and else the `text`."""

    figures: dict[str, Any]
    text: str
