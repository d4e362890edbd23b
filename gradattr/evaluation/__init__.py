"""`gradattr evaluate`: checks scores and fixes by training again.

measures.py lists the measures, and each has a file: lds.py, selection.py, removal.py, comparison.py and
projection.py. The first three retrain through experiment.py. With --follow, replayed_removal.py replays a recorded run
instead, and token_removal.py decides what it masks. Replies and judges are in sampling/.
"""
