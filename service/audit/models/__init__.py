"""Finds, loads, prepares and saves models."""
