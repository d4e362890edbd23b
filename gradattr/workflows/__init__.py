"""The jobs that are built on scores: trace, select, audit and doctor."""
