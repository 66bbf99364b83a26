"""The stages, from the model to the report. Importing one's module gives it a rule."""

from assay.pipeline.stages import (
    graphs,
    measurements,
    source,
    tables,
    tasks,
    texts,
    variants,
    weights,
)

__all__ = ["graphs", "measurements", "source", "tables", "tasks", "texts", "variants", "weights"]
