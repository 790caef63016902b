"""The plan of each run: its name, its inputs and their fingerprint, and its attempt."""
