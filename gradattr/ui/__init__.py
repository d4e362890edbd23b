"""Shows scores to people: the HTML report (report.py) and the matplotlib plots (score_plots.py)."""
