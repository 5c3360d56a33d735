"""The largest input that an audit accepts. Anything larger is refused before it is unpacked or built."""

MAX_UNPACKED_BYTES = 32 * 10**9
"""Of one zip or .npz archive."""

MAX_ARCHIVE_MEMBERS = 20_000

MAX_NODES = 500_000
"""Over all subgraphs, with local functions inlined."""

MAX_NESTING = 24
"""Levels of subgraphs and function calls. Protobuf itself stops parsing at about 32 levels of subgraphs."""

MAX_GENERATED_BYTES = 2 * 10**9
"""Of one generated input."""

MAX_SPARSE_BYTES = 10**9
"""Of one sparse tensor once it is dense."""
