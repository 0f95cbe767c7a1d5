"""The agent, which starts and watches the ranks on a node, and the hook, which runs inside them.

Both run on Python 3.10 or newer, with the standard library and relative imports only.
"""
