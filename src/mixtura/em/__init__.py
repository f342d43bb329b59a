"""One run of EM: the iteration, its acceleration, its regularization and its stopping rule.

Start with `loop.run_em` and `steps.iterate_em`.
"""
