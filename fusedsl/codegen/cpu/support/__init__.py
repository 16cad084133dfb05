"""LLVM IR for the thread team and the block pool that every CPU launch shares."""
