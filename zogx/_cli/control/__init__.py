"""`zogx control`."""
