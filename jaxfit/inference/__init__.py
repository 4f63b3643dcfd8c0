"""What can be worked out from a finished fit: likelihoods, intervals, tests and reports."""
