"""The commands that use a fine-tuned model: evaluate and predict."""
