"""What tensors hold, and how far one run's are from another's."""
