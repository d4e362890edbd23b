"""`gradattr score --exact`: scores from whole, unprojected gradients, which are computed with the model.

scoring.py checks the arguments, and then calls one of two modules. data_files.py scores every row of a data file.
reranking.py recomputes only the rows of a store that could be at either end of a ranking, which candidates.py finds.
Both use scorer.py, which multiplies each row's gradient with the vectors from target_gradients.py.
tokens.py scores every token instead, for --token-scores.
"""
