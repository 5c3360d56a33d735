"""The `halfcheck` command. Its modules import the engine late, so that `--help` answers at once."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from halfcheck.service.large_pages import with_large_pages

# Each is a module of this package that holds a command of the same name.
COMMANDS = ["audit", "gate", "rewrite", "devices", "example", "serve", "worker"]
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="halfcheck", message="halfcheck %(version)s")
def halfcheck() -> None:
    """Find the node that breaks an ONNX model in fp16, and get a verified fix.

    \b
    Exit status:
      0  the gate passed
      1  the gate failed
      2  an input or option is unusable
      3  the audit could not run
    """


def launch() -> NoReturn:
    """The installed command. An audit starts over once, with a setting that a running process cannot take."""
    environment = with_large_pages(os.environ)
    if sys.platform == "linux" and sys.argv[1:2] == ["audit"] and environment != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    main()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        status = halfcheck.main(arguments, prog_name="halfcheck", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        status = INTERRUPTED
    except Exception as error:
        from halfcheck.service.cli.failures import explain
        from halfcheck.service.formats.wording import printable

        failure = explain(error)
        click.echo(f"Error: {printable(str(failure))}", err=True)
        status = failure.exit_status
    sys.exit(status or 0)
