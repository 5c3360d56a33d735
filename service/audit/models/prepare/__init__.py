"""Brings a protobuf to the one form that the rest of Halfcheck assumes."""
