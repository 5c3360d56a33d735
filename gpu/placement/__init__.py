"""Where a provider puts each node of a graph, and why: traced from a session, or predicted from a table."""
