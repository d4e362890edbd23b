"""How accurate the scores are, and how well they predict retraining."""
