"""OpenAI's chat and completions protocol."""
