"""Device state, step inputs, CUDA graphs and sampling."""
