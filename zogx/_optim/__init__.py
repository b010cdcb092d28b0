"""The optimizers, their populations, and their logs."""
