"""Configuration, the step loop, and the client that talks to its process."""
