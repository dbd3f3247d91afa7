"""Internal. Findings, tables and traces, as text, HTML and files."""
