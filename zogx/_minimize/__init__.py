"""Minimises a function of one vector: `Search`, its kinds of run, and the loop over it."""
