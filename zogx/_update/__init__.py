"""From a step's slopes to the new parameters."""
