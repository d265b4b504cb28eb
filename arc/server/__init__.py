"""HTTP, SSE, the key, the queue's limit and metrics, in no protocol. Each protocol is a folder here."""
