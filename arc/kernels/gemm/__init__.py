"""Matrix multiplication, with plain or quantised weights."""
