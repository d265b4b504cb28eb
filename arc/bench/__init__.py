"""Load, verdicts, records and quality evaluation."""
