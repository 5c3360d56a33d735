"""Reads, generates and varies a model's inputs."""
