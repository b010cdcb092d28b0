"""Zero-order estimates as autograd Functions."""
