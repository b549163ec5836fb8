"""Models of the real classes with a few random weights, for tests that must not download."""

from robonb.demo.text_model import tiny_sentence_model

__all__ = ["tiny_sentence_model"]
