"""The mathematics that architectures share. Activations are (1, channels, 1, tokens) throughout."""
