"""A report as text for a terminal, a test runner, a code scanner or a pull request."""
