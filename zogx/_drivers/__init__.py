"""Functions that drive optimizers from outside: minimize, calibrate and replay."""
