"""Settings: reading YAML as DVC does, validating params.yaml, and building objects from it."""
