"""Several ranks: starting them, their process groups, and their collectives."""
