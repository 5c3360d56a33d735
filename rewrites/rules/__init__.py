"""One rule per file. `patterns` holds what their matchers share."""
