"""Studies: a file that describes an outside simulator, and the commands that work on it.

The study file:           spec, with keys, variables, simulator_section and sections
Its tables:               contents; given (runs); measurements (wide), records (series and long)
The measurements:         field (as arrays), comparison (beside the first runs), sampling
The simulator:            program, slots, model_folder; definition (whether it has changed)
In the library's terms:   problem, errors, noise, series; tasks (what a command asks); runner
What is kept:             study, folder, run_table, kept, digests; forecast and its products
The commands:             commands/, with advice on what to do next
"""
