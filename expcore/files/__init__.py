"""How expcore writes and reads its files: whole or not at all, versioned, and free of secrets."""
