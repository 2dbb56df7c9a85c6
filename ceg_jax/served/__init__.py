"""A language model behind an OpenAI-compatible chat server, as a baseline, as the teacher and as a judge."""
