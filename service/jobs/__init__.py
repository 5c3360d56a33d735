"""Durable audits: a queue in the database, workers, and one child process per audit."""
