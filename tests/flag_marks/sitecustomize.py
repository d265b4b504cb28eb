"""Python imports this as it starts, in each process of a test that has a flag mark."""

from tests.flag_marks import witness

witness.install()
