"""Reads labelled files as people have them.

`tables.read_table` turns any format into records. One module for each shape of example (`texts`,
`sentences`, `questions`, `choices`) then finds its fields in those records.
"""
