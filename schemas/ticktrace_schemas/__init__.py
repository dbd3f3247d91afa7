"""Internal. The records that travel on the topics, and the protocol of the stages that use them."""
