"""Shows scores to people: HTML reports and matplotlib plots (score_plots.py).

The three reports are report.py for rankings, trace_report.py and audit_report.py. page.py writes all of them.
"""
