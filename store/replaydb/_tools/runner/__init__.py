"""Evaluating candidates with a program in any language: what `replaydb run` does."""
