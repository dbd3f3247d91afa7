"""The log on Kafka, through kafka-python.

Private parts of the client are used where it has no public way, so its version is held below 3.1.
"""

from ticktrace_transport.kafka_log.log import KafkaLog

__all__ = ["KafkaLog"]
