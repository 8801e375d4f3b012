"""Fine-tuning a model against sparse changes, and the audit that says whether it worked."""

from pinprick.hardening.pipeline import Hardened, harden
from pinprick.hardening.saved import with_weights

__all__ = ["Hardened", "harden", "with_weights"]
