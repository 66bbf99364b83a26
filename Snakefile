"""llm-assay: from a model's name to results/report.csv. See README.md."""

from assay import layout
from assay.workflow import inputs
from assay.workflow.cores import WHOLE_MACHINE, share, usable_cores
from assay.workflow.inputs import manifest, one_of
from assay.workflow.run import Run

this_run = Run(workflow, str(workflow.current_basedir))
settings, specs, needs = this_run.config, this_run.specs, this_run.needs


# Each job takes the share of the machine that its threads fill. A timed job takes all of it.
resource_scopes:
    machine="local",


wildcard_constraints:
    model=one_of(settings.models),
    variant=one_of(settings.variants),
    recipe=one_of(specs.recipes),
    purpose="calibration|parity",
    device="cpu",
    settings=r"[a-z][a-z0-9_+-]*",
    batch=r"[1-9][0-9]*",
    sequence=r"[1-9][0-9]*",


rule all:
    input:
        layout.REPORT,


include: "workflow/rules/source.smk"
include: "workflow/rules/graphs.smk"
include: "workflow/rules/quantize.smk"
include: "workflow/rules/variants.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/report.smk"


onstart:
    this_run.start()


onsuccess:
    this_run.finish()


onerror:
    this_run.finish()
