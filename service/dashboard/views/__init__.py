"""Arranges reports for the templates. Nothing here measures or judges."""
