"""One file for each algorithm: its optimizer, its state, its distribution and its update."""
