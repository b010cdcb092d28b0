"""Functions that drive optimizers from outside: calibrate and replay."""
