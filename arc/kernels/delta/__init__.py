"""The gated delta rule of Gated DeltaNet, with its convolution, norms and gates."""
