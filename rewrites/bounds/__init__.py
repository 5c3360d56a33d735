"""What each tensor can hold, from the graph and weights alone."""

from halfcheck.rewrites.bounds.analysis import Analysis, analyse
from halfcheck.rewrites.bounds.domain import Domain, InputKind, InputRange
from halfcheck.rewrites.bounds.gaps import Gap, Reason
from halfcheck.rewrites.bounds.tables import table_limits

__all__ = ["Analysis", "Domain", "Gap", "InputKind", "InputRange", "Reason", "analyse", "table_limits"]
