"""The dataflow graph: immutable nodes with symbolic sizes."""
