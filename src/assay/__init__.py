"""Export, quantize, verify and benchmark a language model. See docs/architecture.md."""

import os

__version__ = "0.1.0"

# Both runtimes report usage over the network as soon as they are imported, which would also put
# an upload beside a timed run. They read these switches on import, so they are set here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("NNCF_CI", "1")  # NNCF has no other switch
