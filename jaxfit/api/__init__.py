"""The functions that users call. Each checks its arguments, builds a job and reports on it."""
