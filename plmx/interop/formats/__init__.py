"""The formats of `plmx export`. Each module has two functions:

`write(model, folder, max_length)` writes the files, and returns the card's section on using them.
`reload(model, folder)` gives a function from `Inputs` to what those files compute.
"""
