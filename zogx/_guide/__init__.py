"""The parts of the guided direction: its layers, what a forward pass records, and its rate."""
