"""Admission, the token budget, pages and the prefix index, on plain integers."""
