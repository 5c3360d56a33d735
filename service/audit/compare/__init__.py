"""Compares a program's results with the reference's."""
