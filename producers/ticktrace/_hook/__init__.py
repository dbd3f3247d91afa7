"""The folder that goes on PYTHONPATH. Every module here would be importable by its bare name."""
