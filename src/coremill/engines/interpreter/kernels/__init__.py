"""Machine code for the hot loops of large models, built with llvmlite when it is first needed.

Each routine compiles in a few hundredths of a second, so nothing is cached on disk. The plain ops in
`interpreter/ops` define what is right, and these are tested against them.
"""
