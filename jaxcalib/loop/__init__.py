"""The loop that spends a budget of simulator runs: fit a surrogate, propose runs, make them.

`Loop` asks a `Strategy` where to run. Its `RunLog` writes each `Run` to a `RunStore`, in memory or
in SQLite, and has a `Runner` make it. The library and the command line use the same loop.
"""
