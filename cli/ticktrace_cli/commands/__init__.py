"""One module for each command. It parses flags, calls one thing, and prints.

A command imports what is slow to load only when it runs, so that the others start quickly.
"""
