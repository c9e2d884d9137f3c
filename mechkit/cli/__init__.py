"""The `mechkit` command. Each public module here holds the command of its name."""

import errno
import logging
import pkgutil
import sys
from importlib import import_module

import typer

from mechkit._messages import MechkitError
from mechkit.cli._options import with_option_groups

FIRST = ("run", "init", "check", "capture", "probe", "score", "steer", "patch", "export", "show")

app = typer.Typer(
    help="Probes, steering and activation patching that say how far the evidence goes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
for _name in sorted(_names, key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST)):
    app.command(_name)(with_option_groups(getattr(import_module(f"{__name__}.{_name}"), _name)))


def main() -> None:
    """Run a command. A mistake of the user's is one message and exit status 2."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("mechkit").handlers = [handler]
    try:
        app()
    except MechkitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        print(f"error: {error}. Free some space or choose another place.", file=sys.stderr)
        sys.exit(2)
