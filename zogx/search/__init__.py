"""Minimising a function: `minimize`, and `Search` for ask and tell."""
