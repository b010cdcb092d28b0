"""The parts of a gradient estimate: its method, directions, bounds, and shaping of losses."""
