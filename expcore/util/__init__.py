"""Plumbing that every layer uses: files, locks, git, secrets, text, devices and seeding."""
