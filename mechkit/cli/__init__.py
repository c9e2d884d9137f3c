"""The `mechkit` command. Each verb's command follows from its signature and its docstring."""

import atexit
import gc
import pkgutil
from functools import cache
from importlib import import_module

import click

from mechkit.cli.commands import COMMANDS, Command
from mechkit.declarations import verbs
from mechkit.messages import as_command, choose, collecting_notices

JOBS = (
    "Studies",
    "One transcript",
    "Behavior",
    "Probes and monitors",
    "Steering",
    "Patching and circuits",
    "Looking inside",
    "Results",
)


class Mechkit(click.Group):
    """Its help lists the commands by job. One is built only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(every_command(), key=lambda name: JOBS.index(COMMANDS[name].job))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return COMMANDS[cmd_name].built() if cmd_name in every_command() else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        choose(args[0], every_command(), "command")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job in JOBS:
            commands = {name: one for name, one in every_command().items() if one.job == job}
            with formatter.section(job):
                formatter.write_dl([(name, one.summary) for name, one in commands.items()])


@cache
def every_command() -> dict[str, Command]:
    """Those that this package declares, and one for each other verb that names its job."""
    for file in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{file.name}")
    for name, (module, job) in verbs().items():
        COMMANDS.setdefault(name.replace("_", "-"), Command(job, module, name))
    return COMMANDS


app = Mechkit(
    "mechkit",
    help="Probes, steering and activation patching that say how far the evidence goes.",
    no_args_is_help=True,
)


def main() -> None:
    # Sweeping the million objects of torch and transformers, as they load and at exit, takes 2 s.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with as_command(), collecting_notices():
        app()
