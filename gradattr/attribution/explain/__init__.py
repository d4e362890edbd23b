"""`gradattr.session` and `gradattr explain`: a store with its model loaded, to score new targets and explain scores.

session.py is the public class. session_model.py keeps its model, and session_rows.py reads its rows. A score is split
into shares by score_split.py, with read_tokens.py and the forward-mode pass. share_tables.py turns the shares into the
`Explanation` that users get.
"""
