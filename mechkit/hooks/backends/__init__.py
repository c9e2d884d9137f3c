"""Where a model's parts are, in transformers, TransformerLens and nnsight."""
