"""OpenVINO: build a stateful model, and run it."""
