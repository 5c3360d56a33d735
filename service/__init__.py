"""The audit engine, and the CLI, REST API and dashboard around it."""
