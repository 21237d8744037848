"""From a file, a folder or a table in memory to a `Catalog`.

`read` opens the source as a `RawTable`, `rows` gives its columns their roles and units, and `assemble`
validates the rows and arranges them by cluster and bin.
"""
