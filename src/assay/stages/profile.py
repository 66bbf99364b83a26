"""Profile one grid point."""

from pathlib import Path

from assay import artifact
from assay.errors import AssayError
from assay.measure.profile import profile_operators, sample_memory
from assay.measure.trial import Trial, conditions
from assay.measure.worker import in_fresh_process, scratch_for
from assay.progress import note
from assay.report.profile import write_profile
from assay.runtimes import runtime_of


def profile(trial: Trial, output: Path) -> None:
    if obstacle := trial.obstacle():
        raise AssayError(f"{obstacle} Ask for a point that fits.")
    artifact.verify(trial.variant)
    with scratch_for(trial) as scratch:
        note("memory")
        memory = sample_memory(trial, scratch)
        note("operators")
        recorded = in_fresh_process(profile_operators, trial, scratch)
    fields = artifact.origin(trial.variant) | {
        "settings": trial.point.model_dump() | trial.settings.chosen,
        **conditions(
            trial.variant, trial.point.device, trial.threads, recorded["runtime_settings"]
        ),
    }
    libraries = runtime_of(trial.variant).libraries
    with artifact.create(output, "profile", libraries, **fields) as (folder, _):
        write_profile(recorded["phases"], memory, folder)
