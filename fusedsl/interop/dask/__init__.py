"""Calls on Dask arrays. Only `detection` may be imported before one has appeared.

The `executor` gathers a call's programs into one `dataflow`, `chunking` gives each node its chunks, and
`stages` groups the nodes that one task can compute. `building` makes the Dask arrays: a stage runs as a
`recipe`, a reduction across chunks merges `states`, and the rest is a `handover` to dask.array.
"""
