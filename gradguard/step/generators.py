"""The state of random number generators."""

import random
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import numpy as np
import torch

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
    """Python's, NumPy's and PyTorch's default generators. Only the devices in use are touched."""

    def __init__(self, devices: Iterable[torch.device], *, host: bool = True) -> None:
        self.cpu = torch.get_rng_state()
        self.devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self.python = random.getstate() if host else None
        self.numpy = np.random.get_state(legacy=False) if host else None

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)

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
