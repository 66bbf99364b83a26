"""Quality, speed and memory, written once against `Session`."""
