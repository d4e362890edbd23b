"""Terminal output, atomic writes, and the rule for replacing files."""
