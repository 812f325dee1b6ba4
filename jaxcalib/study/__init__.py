"""Studies: a file that describes an outside simulator, and the commands that work on it.

What the user wrote:      spec, sections; contents, measurements, given (the tables)
The simulator:            program, slots
In the library's terms:   problem, noise; tasks (what each command asks of the loop); runner
What is kept:             study, folder, run_table, kept
The commands:             commands/, with advice on what to do next
"""
