"""Every rule, in the order that an audit tries them."""

from halfcheck.rewrites.rule import Rule
from halfcheck.rewrites.rules import fuse_norm, lrn_to_pool, safe_mask

RULES: dict[str, Rule] = {module.RULE.name: module.RULE for module in (safe_mask, fuse_norm, lrn_to_pool)}
