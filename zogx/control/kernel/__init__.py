"""The episode kernel: from one traced step to compiled code that plays whole episodes.

recording.py     lists a step's operators and numbers, to see whether a kernel still fits it
masks.py         turns `x[mask] += 1` into operators whose sizes are fixed
tracer.py        follows those operators, and decomposes them until each has a rule
twins.py         keeps what each tensor holds in terms of the graph, and what comes from outside
rules.py         turns operators into primitives, with elementwise.py and indexing.py
rewrites.py      decomposes what torch does not, with linear_algebra.py and layers.py
graph.py         the primitives, and `Value`, which builds them for all elements of a tensor
printer.py       prints the graph as C++, over csrc/episode/
cpu.py, cuda.py  compile that source and run it; cache.py keeps what they compile
program.py       a traced step with its kernel, and the tensors that go in and out
schedule.py      splits a batch into launches
verification.py  compares a new kernel with the eager loop
snapshot.py      tells whether any of Python's objects that a step can reach has changed
side_effects.py  finds a step that changes Python's objects
"""
