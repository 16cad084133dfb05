"""Loop nests, and the lowering of graph nodes to them."""
