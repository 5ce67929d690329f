"""The innermost loops, which are generated as LLVM IR for the processor's instruction set.

The automatic vectoriser neither keeps a tile of sums in registers nor uses dot-product instructions. These loops are
compiled apart from the executor, which calls them through a table, so one process can run several instruction sets.
"""
