"""Finds the nodes that break in half precision, and judges each by its effect on the outputs."""
