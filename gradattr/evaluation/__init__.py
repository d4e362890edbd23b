"""Whether scores predict retraining, whether selections help, and what a projection loses."""
