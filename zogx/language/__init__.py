"""Fine-tuning of language models: Guided, the trainers, and the commands with their data."""
