"""The guard of Hugging Face's ``Trainer``: a loop whose step is ``compute_loss``."""

import inspect
from collections.abc import Callable, Sequence
from math import isclose
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback

from gradguard.constants import TARGET
from gradguard.guard.accumulation import Window
from gradguard.guard.guard import Guard
from gradguard.guard.patches import Patches
from gradguard.guard.state import State
from gradguard.hosts.lightning import _lightning
from gradguard.hosts.loop.guard import GuardOfLoops
from gradguard.hosts.loop.host import LoopHost
from gradguard.hosts.trackers import Trackers
from gradguard.step.step import See

STATE_KEY = "gradguard"
"""Not the class's name, or the trainer could put a guard with default options in this one's place on a resume."""
_COUNT = "num_items_in_batch"
_AUTOCAST = {"bf16": "bfloat16", "fp16": "float16"}


class TransformersHost(LoopHost):
    usage = "TransformersGuard({})"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model_wrapped, [trainer.optimizer], None)
        self.trackers: list[Trackers] = []
        self.trainer, accelerator = trainer, trainer.accelerator
        boards = (c.tb_writer for c in trainer.callback_handler.callbacks if isinstance(c, TensorBoardCallback))
        self._writers = [writer for writer in boards if writer is not None]
        if accelerator.mixed_precision == "fp8":
            self.unsupported = "Float8 training is not supported yet. Run a few steps in bfloat16 to check this model."

    def step_number(self) -> int:
        return int(self.trainer.state.global_step)

    def run_quietly(self, compute: Callable[[], Tensor], see: See) -> Tensor:
        patches = Patches()
        patches.silence(see(self.trainer), "log")
        try:
            return super().run_quietly(compute, see)
        finally:
            patches.remove()

    def window(self, arguments: tuple[Any, ...]) -> Window | None:
        batch, is_alone = arguments
        batches = getattr(self.trainer, "current_gradient_accumulation_steps", 1)
        if batches == 1 or is_alone or batch["kwargs"].get(_COUNT) is None or self.scale is None:
            return None
        factor = self.loss_scale() / (scaler.get_scale() if (scaler := self.scaler()) else 1.0)
        is_divided = isclose(factor * batches, 1, rel_tol=TARGET)
        return Window(batches, is_divided) if is_divided or isclose(factor, 1, rel_tol=TARGET) else None

    def run_in_double_window(self, arguments: tuple[Any, ...], see: See) -> Tensor:
        """A loss may as well divide by the number of batches."""
        batch, trainer = arguments[0], see(self.trainer)
        lengths = trainer.current_gradient_accumulation_steps, trainer.args.gradient_accumulation_steps
        kwargs = {**batch["kwargs"], _COUNT: 2 * batch["kwargs"][_COUNT]}
        trainer.current_gradient_accumulation_steps, trainer.args.gradient_accumulation_steps = (2 * n for n in lengths)
        try:
            return self.run_again(({**batch, "kwargs": kwargs}, False), 0, see)
        finally:
            trainer.current_gradient_accumulation_steps, trainer.args.gradient_accumulation_steps = lengths

    def scaler(self) -> Any:
        scaler = self.trainer.accelerator.scaler
        return scaler if scaler is not None and scaler.is_enabled() else None

    def is_own(self, value: object) -> bool:
        return issubclass(type(value), TrainerCallback) or super().is_own(value)

    def loggers(self) -> Sequence[Any]:
        return [*super().loggers(), *self.trackers]

    def tensorboard_writers(self) -> list[Any]:
        return self._writers

    def log_folder(self) -> str:
        return str(self.trainer.args.output_dir)

    def setup(self) -> dict[str, Any]:
        setup = super().setup()
        return {**setup, "autocast": setup["autocast"] or _AUTOCAST.get(self.trainer.accelerator.mixed_precision)}


class TransformersGuard(GuardOfLoops, TrainerCallback, _lightning.Callback):  # type: ignore[misc]
    __doc__ = Guard.__doc__
    _patches: Patches | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._leave(finished=False)  # a run that has raised sent no last event
        self._state, self._position = State(self._options), (0, 0)
        if STATE_KEY in state.stateful_callbacks:
            self.load_state_dict(state.stateful_callbacks[STATE_KEY])
        host = TransformersHost(trainer := self._trainer())
        self._options.require_matches(host.model)
        self._patches = Patches()
        host.trackers = [Trackers(trainer, self._patches, failure_raises=self._options.on_failure == "raise")]
        events = self._open(host)

        def compute_loss(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self._belongs_to(trainer):  # it has been taken off after a run that raised
                self._leave(finished=False)
            return events.step(step, args, kwargs) if self._events else step(*args, **kwargs)

        self._patches.wrap(trainer, "compute_loss", compute_loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._events and self._events.should_stop:
            control.should_training_stop = True
        elif control.should_save or control.should_evaluate:  # a new best is saved after its evaluation
            state.stateful_callbacks[STATE_KEY] = self.state_dict()

    on_substep_end = on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self._leave(finished=True)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's first hook. It calls none of an object that is not its own kind of callback."""
        raise TypeError("TransformersGuard is for Hugging Face's Trainer. In Lightning's, use GradGuard.")

    def _trainer(self) -> Any:
        """No event hands a callback the trainer, or the batch."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and self._belongs_to(owner):
                return owner
        raise TypeError("TransformersGuard is for Hugging Face's Trainer. In a loop of your own, use LoopGuard.")

    def _belongs_to(self, trainer: Any) -> bool:
        return any(self is each for each in trainer.callback_handler.callbacks)

    def _leave(self, *, finished: bool) -> None:
        if self._patches:
            self._patches.remove()
        self._end(finished=finished)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_events": None, "_patches": None}
