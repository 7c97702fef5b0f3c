"""The release gate, which tools/gate runs. docs/suite/releasing.md gives its rules.

command.py shows the whole path: describe the tree, run the suite or read its results, judge them, and write the
reports. Every rule that blocks a release is a function in rules.py.
"""
