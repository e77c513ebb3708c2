"""Open a bundle that another tool wrote in ANEMLL's format, without changing its folder."""
