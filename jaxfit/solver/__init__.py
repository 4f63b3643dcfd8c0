"""The numerics, in pure JAX.

Models and objectives are written for one curve and vmapped. Everything else works on a *chunk*:
arrays whose last axis holds one *lane* per curve, so that each operation fills the processor's
vectors with different curves. Shapes are written with N points, P free parameters and C lanes.
"""
