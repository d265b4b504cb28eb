"""Speculative decoding: the drafters, and the verification of their drafts."""
