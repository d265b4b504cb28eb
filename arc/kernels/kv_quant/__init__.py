"""TurboQuant: packing keys and values, and unpacking them."""
