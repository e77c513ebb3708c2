"""Read and write pictures and sound."""
