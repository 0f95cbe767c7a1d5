"""Starts the agent from a copy that is not installed: `python3 -I -S paceline/agent NODE [HOST]`."""

import socket
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    from paceline.agent.server import serve

    serve(node=int(sys.argv[1]), host=sys.argv[2] if len(sys.argv) > 2 else socket.gethostname())
