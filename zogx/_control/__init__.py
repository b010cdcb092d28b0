"""Episodes of a policy on a batched simulator, for all members of a population at once."""
