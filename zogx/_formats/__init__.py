"""What users store: state dicts and logs. Every release must keep reading them."""
