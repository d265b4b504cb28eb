"""A generation in no protocol: a request goes in, and ordered, typed events come out.

`Frontend.prepare` turns a request into a `Generation`, which runs on an engine in this process or another.
"""
