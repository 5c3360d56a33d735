"""Every number that decides something in an audit, with its reason."""

# Judging outputs

WORST_ROW_FACTOR = 10.0
"""A row may be this many times the tolerance off. That catches a row of zeros and spares ordinary spread."""
ROW_FLOOR = 0.01
"""A row counts as at least this share of the typical row's length, so that an empty one raises nothing."""
SHORT_ROW, SHORT_ROW_FLOOR = 16, 0.1
"""A row of fewer values can be near zero by chance, so it gets a higher floor."""

# Room below overflow

LEAST_HEADROOM = 4.0
"""A tensor with less is at risk: other samples of the same kind are often twice as large."""
RESCALED_HEADROOM = 16.0
"""What a rescaled MatMul is given. More is free, but brings its small values nearer the subnormals."""
STREAM_HEADROOM = 256.0
"""Real sentences have moved a residual stream's peak fifty-fold."""
SUBNORMAL_MARGIN = 16
"""Values this far above the subnormals lose nothing to them. This far inside, they keep too few digits."""

# Diagnosis

SUSPECT_FROM_ROUNDOFFS = 5
"""A node whose own error is more than a few roundings may be where a fault begins."""
SOUND_ERROR = 0.05
"""Past this a tensor is ruined already, and what follows from it is no new fault."""
RISK_FROM_TOLERANCE_USED = 0.25
"""A fault that takes this much by itself is a risk, though the outputs hold."""
DIAGNOSIS_ROUNDS = 4
"""Faults that hide each other are uncovered this many deep."""
ONE_BY_ONE_NODES, ONE_BY_ONE_FLOPS = 3000, 10**9
"""The repeats of a fault are tried singly while all those runs together take about a tenth of a second."""
DEVICE_BLAME_STEPS = (0.1, 1e-2, 3e-3, 1e-3, 0.0)
"""A device's kernels are blamed from the worst down, by their error, until fp32 for them is enough."""

# Repair

HELD_OUT_EVERY = 3
"""One sample in this many is hidden from the plan, to show that the repair holds beyond what it saw."""
LEAST_GAIN = 0.8
"""A change must cut an error to this share. Less than that is within the luck of rounding."""
SOUND_SITE_ROUNDOFFS = 4
"""A rewritten site may be a few roundings off."""
MASKED_BELOW = -1000.0
"""An additive mask below this leaves nothing of a score after a softmax."""
INEXACT_RULES_MAY_USE = 0.1
"""Of the tolerance, in fp32. Beyond it they change what the model computes."""
PLAN_MAY_USE = 0.5
"""Of the tolerance. Inputs that the plan never saw need the rest."""
LEAST_HALF_SHARE = 0.5
"""Of the MatMul FLOPs. With most of its arithmetic back in fp32, a model is no half-precision model."""
DEVICE_ROUNDS = 4
"""How often a plan is mended for what a device gets wrong."""

# Many steps

DEFAULT_STEPS = 8
"""Enough to read the cache back and to take a merged decoder's other branch. Each step costs a run."""
STEP_POINTS = 128
"""A longer run is judged in about this many stretches. One bad step in a stretch is caught as a bad row."""
LEAST_VALUES_JUDGED = 16
"""Fewer values can be near zero by chance, so a small output is judged over several steps at once."""
LONGER_RUN_STEPS, LONGER_RUN_NODES, LONGER_RUN_VALUES = 2048, 20_000, 10**9
"""State is stressed over this many steps, or over as many as run so many nodes and read so many values."""
LONGER_RUN_FACTOR = 4
"""A run must be this many times longer to show more than the sample's own does."""
STRIDE_FROM_NODE_RUNS, TOKENS_PER_CALL = 20_000, 32
"""A decoder's run of more nodes takes seconds. Several tokens per call cost about as much as one does."""
SAME_IN_FP32 = 1e-4
"""Sums in another order differ by less than this, and any other change by far more."""
GROWING_ERROR, GROWING_FROM_ERROR = 1.3, 1e-3
"""From a run's second quarter to its last, random errors add up to 1.5 times. Two roundings are noise."""

# Task figures

CONFIDENT_FROM, STILL_DETECTED_FROM = 0.5, 0.45
"""A detection's score. The gap keeps one that lies on the line from counting as lost."""
SAME_BOX_FROM = 0.75
"""Intersection over union. This is COCO's strict measure; at 0.5 a box may move by a third of its width."""
RANKED_SCORES = 512
"""The order of a longer list is compared among its best scores, which are the ones that get read."""
