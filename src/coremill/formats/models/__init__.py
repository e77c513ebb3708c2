"""What both sides know of one model, in a file named after it."""
