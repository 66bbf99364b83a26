"""Quantizers: array functions that return a `QuantizedWeight` and know no runtime."""
