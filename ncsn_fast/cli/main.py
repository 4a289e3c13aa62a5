"""The entry point. Every failure is one line and a non-zero exit."""

import re
import sys
from typing import NoReturn

import click

from ncsn_fast import __version__
from ncsn_fast.cli import learning, models, sampling

EXPECTED_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError, ImportError, RuntimeError)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Sample from NCSN, NCSNv2, NCSN++ and DDPM checkpoints, fast.

    MODEL is a checkpoint file, a run folder, hf://owner/name, or the bundled model "fashion".

    \b
    ncsn-fast sample fashion --n 16 --out samples --grid grid.png
    ncsn-fast info fashion
    """


def _note_traceback(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    context.ensure_object(dict)["traceback"] = wanted


for command in (
    *(sampling.sample, sampling.inpaint, learning.train, learning.evaluate),
    *(models.info, models.convert, models.bench),
):
    click.option(
        "--traceback",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_note_traceback,
        help="Show where an error came from.",
    )(command)
    cli.add_command(command)


def main() -> None:
    switches: dict[str, bool] = {}
    try:
        cli(prog_name="ncsn-fast", standalone_mode=False, obj=switches)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except Exception as error:
        if switches.get("traceback"):
            raise
        if not isinstance(error, EXPECTED_ERRORS):
            _fail(f"{type(error).__name__}: {error} (--traceback shows where)", 1)
        _fail(_with_flags(str(error) or type(error).__name__), 1)


def _with_flags(message: str) -> str:
    """Replace Python arguments in a message by their flags: `step_size=` becomes `--step-size`."""
    flags = {
        option.name: "/".join([option.opts[0], *option.secondary_opts])
        for command in cli.commands.values()
        for option in command.params
        if isinstance(option, click.Option)
    }
    message = message.replace("config=False", "--no-config").replace("=True or False", "=")
    message = message.replace("ema=False", "--no-ema").replace("ema=True", "--ema")
    return re.sub(r"\b(\w+)=(?!\w)", lambda match: flags.get(match[1], match[0]), message)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"ncsn-fast: {' '.join(message.split())}", err=True)
    sys.exit(code)
