"""What users run today. Each optional peer is imported only when it is set up."""
