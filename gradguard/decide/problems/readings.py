"""Each kind of observation, and what reads it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradguard.decide.problems import gradients, ranks, samples, steps, weights
from gradguard.observation import (
    Discarded,
    Division,
    Frozen,
    Handover,
    Idle,
    Influence,
    Movement,
    Observation,
    Reduction,
    Repeat,
    Replicas,
    Skips,
)
from gradguard.report import Problem

READERS: dict[type[Observation], Callable[[Any], Iterator[Problem]]] = {
    Handover: gradients.in_handover,
    Discarded: gradients.in_discarded,
    Division: gradients.in_division,
    Repeat: steps.in_repeat,
    Movement: weights.in_movement,
    Frozen: weights.in_frozen,
    Skips: weights.in_skips,
    Idle: weights.in_idle,
    Replicas: ranks.in_replicas,
    Reduction: ranks.in_reduction,
    Influence: samples.in_influence,
}


def problems_in(observations: Iterable[Observation]) -> Iterator[Problem]:
    return (problem for seen in observations for problem in READERS[type(seen)](seen))
