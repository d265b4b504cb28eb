"""Options in; one resolved and announced configuration out. Nothing here imports torch."""
