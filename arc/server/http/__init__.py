"""Sockets, bodies and replies, within the bounds on time and memory."""
