"""Turns texts, images and audio into inputs, with the model's own preprocessor files."""
