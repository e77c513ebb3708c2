"""An OpenAI-compatible HTTP server, built on the public interface alone."""
