"""One module for each command. This one holds what they return, and prints that or the error."""

import dis
import json
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import typer

_PACKAGE = Path(__file__).parents[2]


class Answer(NamedTuple):
    """`figures` are printed with --json, and else the `text`."""

    figures: dict[str, Any]
    text: str


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` statement of this package made the error, and so put it in plain words."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raised and Path(code.co_filename).is_relative_to(_PACKAGE)


def _explain(error: Exception) -> tuple[str, int]:
    """The message and the exit status: 2 for bad input, and 1 for anything else."""
    if isinstance(error, ValueError | RuntimeError) and _is_deliberate(error):
        return f"Error: {error}", 2 if isinstance(error, ValueError) else 1
    if isinstance(error, OSError):
        return f"Error: {error}", 1
    with tempfile.NamedTemporaryFile("w", prefix="jaxcalib-", suffix=".txt", delete=False) as file:
        traceback.print_exception(error, file=file)
    return (
        f"Internal error: {type(error).__name__}: {error}\nThis is a fault in jaxcalib. Finished "
        f"runs are kept. Please report it with the traceback, which is in {file.name}"
    ), 1


def say(as_json: bool, work: Callable[[], Answer]) -> None:
    """Print the answer, or the error."""
    said: list[str] = []

    def show(message: Any, category: type, *_: Any) -> None:
        if category.__name__ == "CalibrationWarning" and str(message) not in said:
            said.append(str(message))
            typer.echo(f"Warning: {message}", err=True)

    def fail(message: str, status: int) -> NoReturn:
        typer.echo(message, err=True)
        if as_json:
            typer.echo(json.dumps({"error": message}))
        raise typer.Exit(status)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            figures, text = work()
        except Exception as error:
            fail(*_explain(error))
        except KeyboardInterrupt:
            fail("Interrupted. Finished runs are kept: to go on, run again, without --fresh.", 1)
    typer.echo(json.dumps(_plain(figures | {"warnings": said})) if as_json else text)
