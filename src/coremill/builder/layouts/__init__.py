"""What layouts are made of. A layout is a tensor contract, and belongs to a pipeline."""
