"""Internal. What travels on the topics, and the protocol of the steps that handle it."""
