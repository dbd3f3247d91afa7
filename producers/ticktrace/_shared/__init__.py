"""What the library shares with the shipper and the commands: formats, folders and text.

This is the library's bottom layer: it imports nothing else of the library but the C extension.
Other packages import nothing else of the library's internals.
"""
