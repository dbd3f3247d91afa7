"""Stores raw records with the last release's `convert` and trace sink, in its own Python.

Standard input has a pickled list of records' values for each commit.
"""

import pickle
import sys

from ticktrace_schemas.step import Delivery

from ticktrace_processors.convert import Convert
from ticktrace_schemas import codec
from ticktrace_schemas.topics import Topic
from ticktrace_sinks.traces import Rolling, TraceSink
from ticktrace_store.files import Files

convert = Convert(1, 1, 1)
sink = TraceSink(Files(sys.argv[1]), Rolling(None, 0))
while values := pickle.load(sys.stdin.buffer):
    raw = [Delivery(0, 0, 0, codec.decode(Topic.RAW, value)) for value in values]
    sink.process([Delivery(0, 0, 0, output.message) for output in convert.process(raw)])
    sink.close()
