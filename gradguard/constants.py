"""Every number that can change a verdict. Shares are of one tensor's gradient, unless they say otherwise."""

TARGET = 1e-2
"""A tensor is checked only if a fault of this size would have been seen. Reported faults are often this small."""
TOLERANCE = 2e-3
"""A smaller gap is not called broken. Correct float32 models reach 1e-3, as GPT-2 does with its logits around -100."""
AGREEMENT = 3e-4
"""The same for the misfit along one direction, which shows a fault's ``LEAST_OVERLAP`` at worst and mostly 0.8 of it.
Correct float32 models mostly stay below 4e-5."""

COARSE_TARGET = 0.3
"""``TARGET`` for the whole of a step in 16 bits or TF32, where a correct ResNet-18's gradient is itself 30% off."""
COARSE_TOLERANCE = 0.04
"""``TOLERANCE`` for the same. Correct bfloat16 gradients of language models lie a median of 2.4% to 2.7% off."""

KERNEL_TARGET = 0.05
"""``TARGET`` for one 16-bit kernel, measured alone, where no other layer's rounding hides it."""
KERNEL_TOLERANCE = 0.02
"""``TOLERANCE`` for the same. One correct bfloat16 block lies a median of 0.6% off, and differences err by as much."""

DIRECTIONS = 4
"""The most directions along which one question is asked."""
MARGIN = 4
"""A gap is beyond the noise at this many error bars. Along k random directions a gap comes out x times too small,
or an error bar does, about once in x**k times. So the margin for k directions is MARGIN ** (DIRECTIONS / k), and a
1% error at right angles to a gradient is missed about once in 256 times."""
MOST_UNRESOLVED = 0.2
"""If more than this share of the exercised tensors is unresolved, there is no verdict. A choice, not a measurement."""
COARSE_MOST_UNRESOLVED = 0.5
"""The same for a 16-bit or compiled gradient, whose backward rule has been checked on its own."""

CLEARANCE = 1e5
"""A float64 step changes the loss by at least this many of its last digits. A few roundings then stay below the
4e-5 at which one direction passes."""
LONGEST_STEP = 2e-2
"""No tensor moves by more than this share of its size. A central difference then errs by its square, near AGREEMENT."""
STEP_RATIO = 5
"""Between the steps that are tried while an error bar is too wide. In float64 its cube is used."""
KERNEL_STEP = 0.4
"""Times the fourth root of its epsilon, a native-dtype kernel's local step. That root balances rounding against the
truncation of a one-sided second-order stencil, and the factor keeps two steps within a quarter of a bfloat16 input."""
FAINT = 1e-3
"""A gradient whose entries are below this share of the typical ones has its rounding measured first. A float32
gradient that is all rounding lies near 1e-7."""
LEAST_OVERLAP = 0.1
"""A direction is drawn again if a gradient shows less than this along it. One draw in twelve does."""
NEIGHBOURS = 8
"""This many tensors in a row pull the loss the same way, so that the errors of one layer add up."""
MOST_GROUPS = 48
"""Where tensors must be measured apart, at most this many groups are. That bounds a failure to some 500 replays."""

ROUNDING_SAMPLES = 12
"""Imitations of the real step's rounding before a gradient is accused. Rounding may act through one scalar, and a
normal draw exceeds MARGIN times the largest of twelve others less than once in 10,000 times."""
ACCUMULATION = 8
"""A float32 kernel rounds each of its partial sums, and the imitation only its result. This is the square root of the
64 or so additions in a row that blocked kernels make. Kernels in 16 bits sum in float32, and need no such factor."""
DRIFT = 100
"""Roundings by which a replay's loss may miss the real one, since compiled code and atomics reorder sums. A nudge of
as many roundings moves a value off a kink that rounding had put it on."""

SEARCH = 8
"""A kernel that takes this many branches may be a search. Bisection takes one for each bit, and bfloat16 has eight."""
HUGE = 1e8
"""An additive mask of this size swallows what it is added to: float32 resolves one part in 1.7e7."""
LONGEST_STREAK = 15
"""Checks in a row that may rest on hints. The next is whole and in float64, which adds a sixteenth of its cost.
Also the updates in a row that may move nothing: the default schedule's early checks span as many."""
