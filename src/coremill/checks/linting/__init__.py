"""Check a program against what others have reported of Core ML and the Neural Engine."""
