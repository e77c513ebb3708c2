"""What `verify` found, as values and as a page. Nothing here needs torch."""
