"""Does `expcore paper`: gives a LaTeX paper its numbers, and checks its claims."""
