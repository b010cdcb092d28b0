"""Adapters to other libraries. Each module imports its own library when it is used."""
