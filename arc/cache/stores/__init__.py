"""One module for each kind of cache storage."""
