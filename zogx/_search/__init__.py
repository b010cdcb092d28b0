"""Where to look: methods, directions, and the shaping of losses."""
