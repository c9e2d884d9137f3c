"""The `mechkit` command. Each module here holds the command of its name."""

import atexit
import gc
import pkgutil
from importlib import import_module

import typer

from mechkit.cli.flags.common import with_option_groups
from mechkit.messages import as_command

FIRST = ("run", "init", "check", "capture", "probe", "score", "steer", "patch", "export", "show")

app = typer.Typer(
    help="Probes, steering and activation patching that say how far the evidence goes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_names = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
for _name in sorted(_names, key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST)):
    _command = getattr(import_module(f"{__name__}.{_name}"), _name)
    app.command(_name.replace("_", "-"))(with_option_groups(_command))


def main() -> None:
    # Sweeping the million objects of torch and transformers, as they load and at exit, takes 2 s.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with as_command():
        app()
