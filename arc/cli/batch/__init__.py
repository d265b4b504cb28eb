"""`arc run --requests`: OpenAI's batch format in, and its result format out, one line as each finishes."""
