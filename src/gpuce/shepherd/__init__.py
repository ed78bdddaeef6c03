"""One attempt's life on a node.

The shepherd and all that it imports use only Python 3.9's standard library and `pynvml`, and import
little, because on a batch system Python starts once for each job.
"""
