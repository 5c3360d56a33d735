"""Where a model parts from its fp32 reference, other than by rounding its results, and why."""
