"""From text to codec indices, and from those to sound."""
