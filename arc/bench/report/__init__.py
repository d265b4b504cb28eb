"""Views of a record: tables, plots, and the manual's results pages."""
