"""Start a simulator as an outside program, and read its outputs.

workers         carries out jobs side by side, here or on a Dask cluster
jobs            takes one run from its inputs to its result, restarting it if need be
supervisor      the process that watches the program, and enforces its time-out
call_function   the program, when the simulator is a Python function
copies          gives each run its own copies of the model's files
locks           keeps two processes from working in one folder
sources         finds the files that a simulator depends on

results         reads all that a run gives, with the modules below and `tables/series.py`
outputs         reads the outputs from what the program wrote, whatever its form
log             finds the last value of a name in a free-form log
statements      interprets one line of such a log
markers         finds a value by the text before it, or by a pattern

pest_templates, instructions, dakota    the files of PEST and of Dakota
"""
