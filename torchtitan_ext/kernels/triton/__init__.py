"""The Triton source of the operators one folder up. It is imported when one of them first runs.

Each kernel reads its inputs once, computes in fp32, and rounds once. Widths are compile-time constants, which lets
loads be vectorised; counts of tokens are never specialised on, so no batch compiles anything anew.
"""
