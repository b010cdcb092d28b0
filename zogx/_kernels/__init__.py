"""The compiled operators, and the three public functions that are little more than those."""
