"""Hold a program's text against what others have reported of Core ML and the Neural Engine."""
