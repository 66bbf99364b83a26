"""The stages, from the model to the report. Importing one's module gives it a rule."""

from assay.pipeline.stages import (  # noqa: F401
    graphs,
    measurements,
    race,
    search,
    source,
    tables,
    tasks,
    texts,
    variants,
    weights,
)
