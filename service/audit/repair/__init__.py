"""Plans the fixed model from measurements, builds it, and verifies the written file."""
