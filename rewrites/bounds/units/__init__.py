"""Groups of nodes that are bounded together, because intervals forget how their operands are related."""
