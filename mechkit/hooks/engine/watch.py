"""Notices when a live model has changed, so that nothing kept from before is used again."""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.checksums import attributes, config_checksum
from mechkit.hooks.backends.wiring import MODEL_ERRORS, has_user_code, raised_by_model
from mechkit.hooks.engine.trial import TOKENS, TRANSFORMERS, trial


class Watch:
    """`identity` is the part of a description that says which model this is.

    `epoch` moves on whenever its numbers may have changed. `build` moves on whenever the way in
    which they are computed may have, so that the shortcuts must be tried again.
    """

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.identity: dict[str, Any] = {}
        self.epoch = self.build = 0
        self._settings: Any = None
        self._unhooked: dict[str, Any] = {}  # the identity when last there were no hooks

    def look(self) -> None:
        architecture, before = self._architecture, self.identity
        if rewired := architecture.rewired:
            architecture.survey()
        hooked = architecture.has_user_hooks()
        now = self.identity = {
            **architecture.identity(),
            "config": config_checksum(architecture.network.config),
            "transformers": TRANSFORMERS,
            # What a hook does cannot be known without calling it, so it matches nothing later.
            "hooks": uuid4().hex if hooked else None,
            "behavior": self.trial(TOKENS),
        }
        settings = [
            architecture.device,
            architecture.dtype,
            architecture.attention,
            attributes(architecture.network),
        ]
        # The user's code may hold its state anywhere, and may act on tokens that the trial lacks.
        opaque = has_user_code(architecture.network)
        rebuilt = rewired or settings != self._settings or now["config"] != before.get("config")
        if not hooked:
            moved = now["behavior"] != self._unhooked.get("behavior")
            retuned = now.get("checksum") != self._unhooked.get("checksum")
            rebuilt |= moved and (opaque or not retuned)
            self._unhooked = now
        if rebuilt:
            self.build += 1
            architecture.forget_limits()
        if rebuilt or opaque or now != before:
            self.epoch += 1
        self._settings = settings

    def trial(self, tokens: Sequence[int]) -> dict[str, Any] | None:
        """None where it would call the user's hooks or a server, or the model refuses it."""
        if self._architecture.remote or self._architecture.has_user_hooks():
            return None
        try:
            return trial(self._architecture, tokens)
        except MODEL_ERRORS as error:  # the user's code may suit only the user's prompts
            if not raised_by_model(error):
                raise
            return None
