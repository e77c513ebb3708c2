"""One file for each `model_type`, with a function `read(checkpoint) -> Network`.

Where a family's releases name a tensor in several ways, its file also has `own_name(name) -> str`.
"""
