"""What the optimizers reach, beside their peers at those peers' own defaults."""
