"""What is kept of a run of the body, and how later calls repeat it."""
