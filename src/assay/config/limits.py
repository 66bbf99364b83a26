"""What a variant may lose."""

from typing import Annotated, Self

from pydantic import Field

from assay.config.base import Amount, Section


class Limits(Section):
    """What a variant may lose. A limit that is left out keeps its default."""

    kl_mean: Amount | None = None
    kl_p99: Amount | None = None
    top1_agreement: Annotated[Amount, Field(le=1)] | None = None
    """A lower limit, as a fraction; all the others are upper limits."""
    perplexity_ratio: Amount | None = None
    max_logit_diff: Amount | None = None
    path_kl: Amount | None = None

    def overridden_by(self, other: Self | None) -> Self:
        return self.model_copy(update=other.model_dump(exclude_none=True)) if other else self


# A variant that is past one of these is another model, whatever its precision.
_ANY = Limits(kl_mean=0.6, top1_agreement=0.5)
_OWN = {
    # At a rare position, two fp32 passes of transformers itself differ by 2e-3 in a logit. So the
    # tight check is the KL: 1e-8 is a typical logit error of about 1e-4.
    "fp32": Limits(kl_mean=1e-8, max_logit_diff=1e-2, path_kl=1e-8),
    "fp16": Limits(kl_mean=1e-3, path_kl=1e-3),
    "bf16": Limits(kl_mean=0.02, path_kl=0.02),
    "int8": Limits(kl_mean=0.02, path_kl=0.02),
    "int4": Limits(path_kl=0.02),
}
# From the finest precision to the coarsest.
DEFAULT_LIMITS = {precision: _ANY.overridden_by(own) for precision, own in _OWN.items()}
