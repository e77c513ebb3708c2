"""Normalise a chat template, so that Jinja2 and swift-jinja render it alike."""
