"""The step loop, its start-up, its process, and the client that talks to that process."""
