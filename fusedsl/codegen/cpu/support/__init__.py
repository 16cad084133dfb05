"""LLVM IR for the entry, the thread team and the block pool that every CPU launch shares."""
