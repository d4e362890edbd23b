"""Scores of training rows against targets.

Every way of scoring builds a `ScoreSource` (score_source.py), which yields the scores in blocks of rows.
`compute_scores` (scores.py) turns any source into the `Scores` that users get, with its rankings and output files.

The ways of scoring:

- from_stores/ compares stored gradients: cosine, dot, influence and loss.
- exact/ runs the model to compare whole, unprojected gradients.
- bm25.py matches words, and needs no model.

What they share:

- aggregation.py reduces the scores of many targets to one score for each training row.
- top_rows.py and ranking.py find and display the highest and lowest rows.
- score_arrays.py and score_tables.py write scores to disk.
- token_scores.py writes and reads the scores of single tokens, and recorded_tokens.py numbers those of a recorded run.

What builds on scores:

- explain/ is `gradattr.session`, which splits one score over tokens and layers.
- picking/ picks rows in order of score, skipping near-duplicates.
- token_masks.py picks tokens in order of score, and writes the data with them masked.

To add a metric for stored gradients, write it in from_stores/, choose it in `_StoreScorer._prepare_metric`, and add it
to `Metric` in config/score.py and to metric_labels.py. To add a way of scoring, put a module or package next to bm25.py
that returns a `ScoreSource`, and call it from workflows/scoring.py. losses.py in from_stores/ is the shortest example.
"""
