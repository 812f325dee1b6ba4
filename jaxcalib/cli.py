"""The command line. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    from jaxcalib.study.answer import Answer
    from jaxcalib.study.study import Study

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path, typer.Argument(help="The study file.", metavar="STUDY")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Seed = Annotated[int | None, typer.Option(help="Replaces the study's seed.", min=0, max=2**62)]
Budget = Annotated[int | None, typer.Option(help="Replaces the study's budget.", min=2, max=10_000)]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set aside the runs of a changed simulator.")]
Keep = Annotated[bool, typer.Option("--keep-runs", help="Keep the runs of a changed simulator.")]


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _say(as_json: bool, work: Callable[[], "Answer"]) -> None:
    """Print the answer; or the error, with status 2 for bad input and 1 for anything else."""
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
        except (ValueError, RuntimeError, OSError) as error:
            fail(f"Error: {error}", 2 if isinstance(error, ValueError) else 1)
        except KeyboardInterrupt:
            fail("Interrupted. Finished runs are kept: run the same command to go on.", 1)
    typer.echo(json.dumps(_plain(figures | {"warnings": said})) if as_json else text)


def _start_jax() -> None:
    from platformdirs import user_cache_path

    from jaxcalib.process import prepare

    prepare(user_cache_path("jaxcalib"))


def _open(file: Path, seed: int | None = None, budget: int | None = None) -> "Study":
    from jaxcalib.study.study import Study

    return Study(file, seed, budget)


def _drive(
    name: str, file: Path, seed: int | None, budget: int | None, fresh: bool, keep: bool, *own: Any
) -> Callable[[], "Answer"]:
    """The work of a command that computes, and so has the study to itself."""

    def work() -> "Answer":
        with (study := _open(file, seed, budget)).driving(fresh, keep):
            study.check_tables()
            _start_jax()
            return pkgutil.resolve_name(f"jaxcalib.study.{name}")(study, *own)

    return work


@app.callback()
def jaxcalib() -> None:
    """Calibrate an expensive simulator: where to measure, what to run, what the parameters are."""


@app.command()
def demo(
    figure: Annotated[Path, typer.Option(help="Where to save the figure.", dir_okay=False)] = Path(
        "jaxcalib-demo.png"
    ),
    seed: Annotated[int, typer.Option(help="The seed of every random choice.", min=0)] = 0,
    as_json: Json = False,
) -> None:
    """Calibrate a built-in DC motor, beside the exact answer."""
    known = figure.suffix.lower() in (".png", ".pdf", ".svg")
    if not known or not os.access(figure.parent, os.W_OK):
        raise typer.BadParameter(
            "name a .png, .pdf or .svg file in a writable folder.", param_hint="--figure"
        )

    def work() -> "Answer":
        _start_jax()
        from jaxcalib.examples import demo
        from jaxcalib.study.answer import Answer

        done = demo.run(seed, lambda line: typer.echo(line, err=True))
        demo.figure(done).savefig(figure, dpi=130)
        figures = demo.figures(done) | {"figure": str(figure)}
        return Answer(figures, f"\n{demo.text(done)}\n\nSaved {figure}")

    _say(as_json, work)


@app.command()
def init(
    place: Annotated[Path, typer.Argument(help="A folder, or a .toml file.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write a commented study that runs as it is."""
    from jaxcalib.study.start import start

    _say(as_json, lambda: start(place))


@app.command()
def design(
    file: File,
    points: Annotated[
        int | None, typer.Option("--points", "--n", "-n", help="How many measurements.", min=1)
    ] = None,
    seed: Seed = None,
    budget: Budget = None,
    fresh: Fresh = False,
    keep_runs: Keep = False,
    as_json: Json = False,
) -> None:
    """Choose where to measure."""
    _say(as_json, _drive("answers:design", file, seed, budget, fresh, keep_runs, points))


@app.command()
def calibrate(
    file: File,
    seed: Seed = None,
    budget: Budget = None,
    fresh: Fresh = False,
    keep_runs: Keep = False,
    as_json: Json = False,
) -> None:
    """Make the runs that matter, and find the parameters. Running again resumes."""
    _say(as_json, _drive("answers:calibrate", file, seed, budget, fresh, keep_runs))


@app.command()
def robust(
    file: File,
    seed: Seed = None,
    budget: Budget = None,
    fresh: Fresh = False,
    keep_runs: Keep = False,
    as_json: Json = False,
) -> None:
    """Find the parameters that stay good as the environment varies."""
    _say(as_json, _drive("answers:robust", file, seed, budget, fresh, keep_runs))


@app.command()
def ask(
    file: File,
    count: Annotated[
        int | None, typer.Option("--count", "-n", help="How many runs.", min=1, max=1000)
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new CSV file.")] = None,
    robust: Annotated[bool, typer.Option("--robust", help="Ask for robust's runs.")] = False,
    seed: Seed = None,
    budget: Budget = None,
    fresh: Fresh = False,
    keep_runs: Keep = False,
    as_json: Json = False,
) -> None:
    """Write the next runs to a table, for you or a scheduler to make."""
    _say(as_json, _drive("asking:ask", file, seed, budget, fresh, keep_runs, count, output, robust))


@app.command()
def tell(
    file: File,
    tables: Annotated[list[Path], typer.Argument(help="Tables from ask, with outputs filled in.")],
    as_json: Json = False,
) -> None:
    """Store the results of runs that were asked for."""
    from jaxcalib.study.telling import tell

    _say(as_json, lambda: tell(_open(file), tables))


@app.command()
def status(file: File, as_json: Json = False) -> None:
    """Show where a study stands."""
    from jaxcalib.study.status import status

    _say(as_json, lambda: status(_open(file)))


@app.command()
def report(
    file: File, fresh: Fresh = False, keep_runs: Keep = False, as_json: Json = False
) -> None:
    """Write the HTML report of the runs so far, without making any."""
    _say(as_json, _drive("answers:report", file, None, None, fresh, keep_runs))


def main() -> None:
    """Run the command line."""
    app(prog_name="jaxcalib")
