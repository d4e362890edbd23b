"""`gradattr evaluate`: checks scores and fixes by training again.

measures.py lists the measures, and each has a file: lds.py, selection.py, removal.py (with replayed_removal.py),
comparison.py and projection.py. The first three retrain through experiment.py. Judges are in sampling/judges.py.
"""
