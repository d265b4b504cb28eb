"""The storage and formats of the streams that layers declare."""
