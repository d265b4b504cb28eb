"""`arc bench`: what to measure, and the record of it."""
