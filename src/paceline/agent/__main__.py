"""Starts the agent from a copy that is not installed: `python3 -I -S paceline/agent NODE [HOST [sent]]`."""

import socket
import sys
from pathlib import Path

if __name__ == "__main__":
    top = Path(__file__).resolve().parents[2]
    sys.path.insert(0, str(top))
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != top / "paceline" / "agent"]
    from paceline.agent.server import serve

    host = sys.argv[2] if len(sys.argv) > 2 else socket.gethostname()
    serve(node=int(sys.argv[1]), host=host, sent_to=top if sys.argv[3:] == ["sent"] else None)
