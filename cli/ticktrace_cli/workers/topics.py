"""`ticktrace topics create`: makes the topics that the workers need, and checks the others."""

from contextlib import closing
from dataclasses import dataclass, field

from ticktrace_schemas.errors import RetryLater
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings


@dataclass
class CreatedTopics:
    """The state of the topics afterwards."""

    created: set[Topic]
    partitions: dict[Topic, int]
    warnings: list[str] = field(default_factory=list)
    wrong_settings: list[str] = field(default_factory=list)


def create_topics(
    settings: Settings, partitions: int | None, replicas: int | None
) -> CreatedTopics:
    """Creates the missing topics, and changes none that exists."""
    with closing(settings.open_log()) as log:
        created = set(log.create_topics(partitions, replicas))
        result = CreatedTopics(created, {topic: log.partitions(topic) for topic in Topic})
        if partitions not in (None, result.partitions[Topic.TIMELINE]):
            result.warnings.append("the partition count is not changed; use another --topic-prefix")
        existing = [topic for topic in Topic if topic not in created]
        try:
            result.wrong_settings += log.misconfigurations(existing)
        except RetryLater as error:
            result.warnings.append(f"the topics' settings are not checked: {error}")
    return result
