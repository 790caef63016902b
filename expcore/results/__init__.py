"""What the seeds of a pipeline add up to: results/, comparisons and reports. Never imports torch."""
