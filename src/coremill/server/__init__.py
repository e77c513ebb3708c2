"""HTTP in OpenAI's shapes, on the public interface alone."""
