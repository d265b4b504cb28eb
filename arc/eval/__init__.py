"""What a cache type costs in quality, measured on the real engine against the unquantised cache."""
