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
