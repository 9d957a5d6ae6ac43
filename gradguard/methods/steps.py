"""How far to move each tensor: so that each changes the loss alike, well clear of its rounding and no more."""

from collections.abc import Collection
from statistics import median

from numpy import cbrt

from gradguard.constants import AGREEMENT, CLEARANCE, LONGEST_STEP, STEP_RATIO
from gradguard.methods.profile import Profile, Scaling
from gradguard.methods.readers import PropagatedReader, SlopeReader

SETTINGS = (0, 1, -1)
"""Powers of the step ratio, in the order in which they are tried while an error bar is too wide."""
_WIDE_RATIO = STEP_RATIO * STEP_RATIO * STEP_RATIO


def scaling_for(
    reader: SlopeReader,
    profile: Profile,
    names: Collection[str],
    null: Collection[str] = (),
    setting: int = 0,
    *,
    aligned: bool = False,
) -> Scaling:
    """A tensor without a gradient moves as far as it safely can, so that the smallest true one would show."""
    active = {name for name in names if profile.norm[name] and name not in null}
    in_kernels = reader.wide and not reader.exact  # a native-dtype kernel takes steps of its own
    factor = 1.0 if in_kernels else (_WIDE_RATIO if reader.exact else STEP_RATIO) ** setting
    change = factor * _change(reader, profile, profile.reaches(active, aligned=aligned) or [0.0])
    steps, clean = {}, reader.exact and not isinstance(reader, PropagatedReader)
    for name in (name for name in names if name in active or not aligned):
        norm, extent = profile.norm[name], profile.extent(name, aligned=aligned)
        if name in active:
            step = change / norm
        elif (name in null or active) and not clean and profile.typical(name):
            step = change / profile.typical(name)  # a longer one would only add the reader's own rounding
        else:
            share = cbrt(reader.epsilon) if active or name in null else LONGEST_STEP
            step = min(factor * share * extent, change / norm if norm else extent)
        steps[name] = min(step, LONGEST_STEP * extent)
    return Scaling(change, steps, aligned, STEP_RATIO ** -SETTINGS.index(setting) if in_kernels else 1.0)


def _change(reader: SlopeReader, profile: Profile, reaches: list[float]) -> float:
    epsilon, typical = reader.epsilon, median(reaches)
    rounding = max([reader.digit, *(epsilon * reach for reach in profile.reaches(profile.gradients))])
    rounding = rounding or epsilon * reader.replay.scale
    if not reader.wide:
        return float(max(rounding / epsilon**0.5 / 2, cbrt(epsilon) / STEP_RATIO * typical))
    usual = min(epsilon**0.5 * typical, cbrt(epsilon) * min(reaches))  # the second keeps one side enough
    # Behind a faint gradient the steps grow long. Past this one, curvature adds more error than rounding loses.
    longest = min(LONGEST_STEP * typical, cbrt(rounding * typical * typical / 2))
    within_reach = max(longest, CLEARANCE * rounding / _WIDE_RATIO) if typical else CLEARANCE * rounding
    return float(min(max(usual, CLEARANCE * rounding), within_reach))


def is_linear_along(profile: Profile, scaling: Scaling) -> bool:
    """Whether the steps are so short that a difference on one side is enough. A true zero changes no digit."""
    steps = scaling.steps.items()
    return all(step <= AGREEMENT / 2 * profile.extent(name) for name, step in steps if profile.norm[name])
