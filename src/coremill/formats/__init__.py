"""What the build side and the run side share: tensors, programs, packages and the manifest."""
