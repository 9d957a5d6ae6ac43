"""For Hugging Face's ``Trainer``."""

from typing import Any

from gradguard.hosts.script.attached.base import AttachedGuard
from gradguard.hosts.transformers import STATE_KEY, TransformersGuard


class Attached(AttachedGuard, TransformersGuard):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._resolve_names(kwargs["model"])
        super().on_train_begin(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        state.stateful_callbacks.pop(STATE_KEY, None)

    on_substep_end = on_epoch_end = on_step_end

    def detach(self) -> None:
        """A run that has raised sends no last event."""
        self._leave(finished=False)
