"""`ucc-safe doctor`: says whether a job would run here, and what to do if it would not."""
