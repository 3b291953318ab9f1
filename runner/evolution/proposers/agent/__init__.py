"""The agent proposer: a model writes a candidate in a conversation with tools. Start at `author.py`."""
