"""The report: a bounded summary of some scores, and the page that shows it."""
