"""What the library shares with the shipper and the commands: formats, folders and text.

Other packages import nothing else of the library's internals.
"""
