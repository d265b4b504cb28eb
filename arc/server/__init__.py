"""Routes, the key, the limits and metrics, in no protocol. Each protocol is a folder here, beside `http`."""
