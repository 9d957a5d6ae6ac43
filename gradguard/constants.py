"""The thresholds of a check, each with one meaning. Shares are of one tensor's gradient, unless they say otherwise."""

TARGET = 1e-2
"""A tensor is checked only if a fault of this size would have been seen. Reported faults are often this small."""
TOLERANCE = 2e-3
"""A smaller gap is not called broken. Correct float32 models reach 1e-3, as GPT-2 does with its logits around -100."""
AGREEMENT = 3e-4
"""The same for the misfit along one direction, which shows a fault's ``LEAST_OVERLAP`` at worst and mostly 0.8 of it.
Correct float32 models mostly stay below 4e-5."""
FLOAT32_NOISE = 4e-4
"""The error bar of that misfit where float32 is the wider dtype. The huge activations of pretrained language models
take it there. A misfit of this size needs two or three directions before it rules out a fault of ``TARGET``."""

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

SHORT_STEP = 1e-8
"""In float64 a typical tensor moves by this share of its size. Rounding then errs by as much, and curvature by less."""
LONGEST_SHORT_STEP = 1e-3
"""The same for a tensor that hardly moves the loss. Branches are held, and curvature errs by its square."""
SMOOTH_STEP = 1e-4
"""Where a step is fitted to each operator, one that saturates moves at least this far. Curvature errs by its square."""
WIDEST_BAND = 1e6
"""The largest ratio between the relative moves of the tensors in one direction. Others get another direction."""
LONGEST_STEP = 2e-2
"""In the step's own dtypes no tensor moves by more than this share of its size. Curvature errs by its square."""
STEP_RATIO = 5
"""Between two steps whose difference is an error bar, and between those that are tried while it is too wide."""
KERNEL_STEP = 0.4
"""Times the fourth root of its epsilon, a native-dtype kernel's local step. That root balances rounding against
the truncation of a one-sided second-order stencil. The factor keeps two steps within a quarter of a bfloat16 input."""
KINK = 4
"""A bend is a kink if it is this many times the bends beside it."""
SAME_OUTPUTS = 4
"""Roundings within which a kernel's outputs in two dtypes are those of one function."""
TINY = 1e-3
"""A gradient whose entries are below this share of the typical ones may be only rounding. A float32 gradient that
is lies near 1e-7."""
LEAST_OVERLAP = 0.1
"""A direction is drawn again if a gradient shows less than this along it. One draw in twelve does."""
NEIGHBOURS = 8
"""This many tensors in a row pull the loss the same way, so that the errors of one layer add up."""
MOST_GROUPS = 48
"""Where tensors must be measured apart, at most this many groups are. That bounds a failure to some 150 passes."""

ROUNDING_SAMPLES = 12
"""Imitations of the real step's rounding before a gradient is accused. Rounding may act through one scalar, and a
normal draw exceeds MARGIN times the largest of twelve others less than once in 10,000 times."""
ACCUMULATION = 8
"""A float32 kernel rounds each of its partial sums, and the imitation only its result. This is the square root of the
64 or so additions in a row that blocked kernels make. Kernels in 16 bits sum in float32, and need no such factor."""
DRIFT = 100
"""Roundings by which a replay's loss may miss the real one, since compiled code and atomics reorder sums."""

MOST_EXCUSED = 0.3
"""No solver is excused for a larger gap, whatever error it has left."""
UNDECIDED = 16
"""A gap of up to this many times what a solver's remaining error explains may still come from ill conditioning."""
MOST_BIAS = 0.75
"""An estimator is excused only once its draws rule out a larger bias. So a factor of two is never within it."""
MOST_DRAWS = 96
"""Fresh sets of probes. With this many, one probe whose square has a spread of 1.4 is bounded by ``MOST_BIAS``."""
SEARCH = 8
"""A kernel that takes this many branches may be a search. Bisection takes one for each bit, and bfloat16 has eight."""
HUGE = 1e8
"""An additive mask of this size swallows what it is added to: float32 resolves one part in 1.7e7."""
AUDIT_EVERY = 16
"""One check in so many rests on no hint, and looks for values that leave PyTorch unseen."""
LONGEST_STREAK = 15
"""Updates in a row that may move nothing: the default schedule's early checks span as many."""
