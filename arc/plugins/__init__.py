"""How a package adds model families and flags to Arc: see `hookspecs` for the hooks."""

from arc.plugins.hookspecs import hookimpl

__all__ = ["hookimpl"]
