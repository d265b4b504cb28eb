"""Between text and token ids: templates, incremental decoding, stop strings and reply parsers. No torch."""
