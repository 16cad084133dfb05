"""Times a segment's schedules on the arrays that a call gives it, and keeps the winners."""
