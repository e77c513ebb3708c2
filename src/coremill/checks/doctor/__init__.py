"""What this machine has installed, and whether it runs a bundle rightly."""
