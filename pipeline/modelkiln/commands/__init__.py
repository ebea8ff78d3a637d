"""The public functions, one verb a file.

Each returns a `Report`, or raises a `KilnError` whose `report` holds what was done by then.
"""
