"""Convert Plapre, with its codec, vocoder and speaker encoder."""
