"""The parts from which syntaxes for tool calls are made."""
