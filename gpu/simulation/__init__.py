"""Rounding to half precision, and each device's arithmetic."""
