"""Read-only questions that matchers ask of a graph."""
