"""Gives every value its type, and its shape where it has one."""
