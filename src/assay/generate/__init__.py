"""Producing tokens, written once against `Session`."""
