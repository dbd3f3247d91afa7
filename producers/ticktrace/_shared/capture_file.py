"""The file in which the shipper gets the events of a capture.

A capture file, version 1, is ID.capture in the ring folder: one line of JSON, then a gzipped Chrome
trace on the wall clock. The line has `version`, the trainer's `identity`, the `windows` of time to
keep as [step, start, end], and the `shift_ns` that takes the wall clock to the stream's.
"""

FORMAT_VERSION = 1
