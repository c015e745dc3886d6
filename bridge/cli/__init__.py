"""The `bridge` command. Each subcommand imports JAX only once it runs, so `--help` is quick."""

import sys

import typer

from bridge.cli import devices, doctor, explain, export, run, serve
from bridge.errors import BridgeError

app = typer.Typer(
    help="Run, export and inspect NxBridge programs and StableHLO on PJRT devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(devices.devices)
app.command()(run.run)
app.command()(export.export)
app.command()(explain.explain)
app.command()(doctor.doctor)


@app.callback()
def _before_any_command() -> None:
    # Graphs nest, and JAX takes many frames for each level.
    sys.setrecursionlimit(20_000)


def main() -> None:
    """Run a command. A failure that the user can act on is one message and exit status 1."""
    try:
        app(prog_name="bridge")
    except BridgeError as error:
        sys.exit(f"error: {error.message}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}")
