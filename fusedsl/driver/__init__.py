"""The way of one call: look up, trace, plan, compile, run."""
