"""Read users' tables by column name: with certainty, or not at all.

`read_table` takes a file through these modules, in this order:

    text_files, workbooks   split the file into grids of cells: one for each separator or sheet
    files                   picks the grid, and its header row
    rows                    separates the rows of data from titles, units, comments and notes
    table                   gives the columns by name, and records what was read
    joins                   puts several tables side by side, or one below another
    series                  reads a simulator's table as series along an axis

They use `headings` to interpret column names and units, `numerals` and `dates` to interpret cells,
and `screening` to detect numbers that are not data. `grids` has the shared types and limits.
"""
