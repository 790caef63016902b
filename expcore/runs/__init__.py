"""The Run handle, and the parts of a run folder that it writes through."""
