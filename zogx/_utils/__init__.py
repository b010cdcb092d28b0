"""What every part uses: checks, pytrees, random state, and torch's private names."""
