"""Adding the producer to a Kubernetes pod."""
