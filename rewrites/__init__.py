"""Graph in, graph out: rewrite rules and the fp16 conversion. Nothing here runs a model."""
