"""Ways to evaluate the members of a population."""
