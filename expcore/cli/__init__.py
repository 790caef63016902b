"""The `expcore` command, and what turns errors into exit codes."""
