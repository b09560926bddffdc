"""What the fine-tuning kinds share. `Kind` is what each defines, and `FineTuning` trains one."""
