"""`zogx finetune`."""
