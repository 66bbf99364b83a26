"""ONNX Runtime: export a portable graph, rewrite it, bind weights to it, run it."""
