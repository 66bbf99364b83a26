"""Source models: fetching, reading, describing and streaming them."""
