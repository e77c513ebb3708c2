"""XLM-RoBERTa differs from RoBERTa only in its tokenizer."""

from coremill.pipelines.embed.build.roberta import own_name, read

__all__ = ["own_name", "read"]
