"""The command line. Each command imports what it needs, so that `--help` is quick."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def jaxcalib() -> None:
    """Calibrate an expensive simulator: where to measure, what to run, what the parameters are."""


@app.command()
def demo(
    figure: Annotated[Path, typer.Option(help="Where to save the figure.", dir_okay=False)] = Path(
        "jaxcalib-demo.png"
    ),
    seed: Annotated[int, typer.Option(help="The seed of every random choice.", min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Calibrate a built-in simulator from start to end, beside a plain space-filling plan."""
    if figure.suffix.lower() not in (".png", ".pdf", ".svg") or not os.access(
        figure.parent, os.W_OK
    ):
        raise typer.BadParameter(
            "name a .png, .pdf or .svg file in a writable folder.", param_hint="--figure"
        )
    # The matrices here are small, and OpenBLAS's threads would only fight XLA's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import jax
    import matplotlib

    jax.config.update("jax_enable_x64", True)
    matplotlib.use("agg")
    from jaxcalib import demo

    plans = demo.run(seed, lambda line: typer.echo(line, err=True))
    demo.figure(plans).savefig(figure, dpi=130)
    if as_json:
        typer.echo(
            json.dumps(
                {name: plan.figures() for name, plan in plans.items()} | {"figure": str(figure)}
            )
        )
    else:
        typer.echo(f"\n{demo.table(plans)}\n\nSaved {figure}")


def main() -> None:
    """Run the command line."""
    app(prog_name="jaxcalib")
