"""Arc: an LLM inference server whose compressed KV cache is its fast path."""
