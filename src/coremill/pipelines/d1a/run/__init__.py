"""Closed questions about a document, answered by a pointer head."""
