"""Writes scheduled nests as LLVM IR with explicit vectors."""
