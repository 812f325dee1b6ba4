"""Start a simulator as an outside program, and read its outputs.

workers         carries out jobs side by side, here or on a Dask cluster
jobs            takes one run from its inputs to its result, restarting it if need be
supervisor      the process that watches the program, and enforces its time-out
call_function   the program, when the simulator is a Python function
locks           keeps two processes from working in one folder
sources         finds the files that a simulator depends on

outputs         reads the outputs from what the program wrote, whatever its form
log             finds the last value of a name in a free-form log
statements      interprets one line of such a log
"""
