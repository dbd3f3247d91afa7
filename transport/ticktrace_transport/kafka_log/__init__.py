"""The log on Kafka, through kafka-python. Only `internals.py` uses that library's private parts."""

from ticktrace_transport.kafka_log.log import KafkaLog

__all__ = ["KafkaLog"]
