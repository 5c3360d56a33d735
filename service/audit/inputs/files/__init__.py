"""Finds, reads and writes the files that hold samples."""
