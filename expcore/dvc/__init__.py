"""All that knows DVC's files, refs, cache or internals, and all that makes a checkout."""
