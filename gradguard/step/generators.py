"""The state of random number generators."""

import random
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from gradguard.step.recurrent import RecurrentDropout, has_recurrent_dropout

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def remember_generator(generator: Any) -> Callable[[Any], object]:
    """Return a function that puts a generator of this kind where this one is now."""
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
        return lambda target: setattr(target.bit_generator, "state", state)
    if isinstance(generator, random.SystemRandom):
        return lambda target: None
    if isinstance(generator, random.Random):
        return methodcaller("setstate", generator.getstate())
    return methodcaller("set_state", generator.get_state())


class GlobalGenerators:
    """PyTorch's default generators on the devices in use and, with ``host``, Python's, NumPy's and cuDNN's.

    Inside an operator ``host`` must be off: cuDNN's state is locked while its kernel runs.
    """

    def __init__(self, devices: Iterable[torch.device], *, host: bool = True) -> None:
        self.cpu = torch.get_rng_state()
        self.devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self.python = random.getstate() if host else None
        self.numpy = np.random.get_state(legacy=False) if host else None
        self._recurrent = {d: RecurrentDropout(d) for d in self.devices if host and has_recurrent_dropout(d)}

    @classmethod
    def seeded(cls, devices: Iterable[torch.device], seed: int) -> "GlobalGenerators":
        """No generator moves until they are restored."""
        states = cls(devices)
        states.cpu = torch.Generator().manual_seed(seed).get_state()
        states.devices = {device: torch.Generator(device).manual_seed(seed).get_state() for device in states.devices}
        states.python = random.Random(seed).getstate()
        states.numpy = np.random.RandomState(seed % 2**32).get_state(legacy=False)
        return states

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.devices.items():
            recurrent = self._recurrent.get(device)
            if recurrent is not None:
                recurrent.restore()
            _set_state(device, state, reseed=recurrent is not None and recurrent.values is None)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)

    def is_current(self) -> bool:
        """Whether PyTorch's generators have drawn nothing since."""
        now = GlobalGenerators(self.devices, host=False)
        return all(map(torch.equal, (self.cpu, *self.devices.values()), (now.cpu, *now.devices.values())))

    def as_plain(self) -> dict[str, Any]:
        devices = {str(device): state for device, state in self.devices.items()}
        return {"cpu": self.cpu, "devices": devices, "python": self.python, "numpy": self.numpy}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "GlobalGenerators":
        """States of devices that this machine lacks are dropped."""
        generators = cls((), host=False)
        generators.cpu, generators.python, generators.numpy = plain["cpu"], plain["python"], plain["numpy"]
        devices = {torch.device(name): state for name, state in plain["devices"].items()}
        generators.devices = {
            d: state for d, state in devices.items() if (d.index or 0) < torch.get_device_module(d).device_count()
        }
        return generators


class Generators:
    """The global ones, and those that the step owns."""

    def __init__(self, shared: GlobalGenerators, own: Iterable[Any]) -> None:
        self._shared, self._own = shared, [(generator, remember_generator(generator)) for generator in own]

    def restore(self) -> None:
        self._shared.restore()
        for generator, put_back in self._own:
            put_back(generator)

    def fresh(self, seed: int) -> "Generators":
        """Other states of the same generators. It moves the step's own."""
        own = [generator for generator, _ in self._own]
        for offset, generator in enumerate(own, 1):
            _reseed(generator, (seed + offset) % 2**32)
        return Generators(GlobalGenerators.seeded(self._shared.devices, seed), own)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _set_state(device: torch.device, state: torch.Tensor, *, reseed: bool) -> None:
    """The usual way makes cuDNN seed its dropout anew. A second generator on the same state does not."""
    if device.type == "cuda" and not reseed:
        torch.cuda.default_generators[device.index or 0].graphsafe_get_state().set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
