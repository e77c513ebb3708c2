"""Tools that judge a bundle or a host."""
