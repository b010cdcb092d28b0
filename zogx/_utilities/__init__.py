"""Gradient utilities, which use no kernel."""
