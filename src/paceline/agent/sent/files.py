"""Answers the requests of `messages.py`."""

import os
from pathlib import Path

from .. import reaper
from ..folders import remove_tree
from .messages import FileRequest, OpenReply, OpenRequest
from .mirror import NODE_ROOT, Mirror, Value
from .pythons import base_environment, fingerprint_folders
from .returning import list_files, read_part


class NodeFiles:
    """All that an agent has been sent. Until it is opened there is no mirror, and paths are the controller's own."""

    def __init__(self, node: int, agent_folder: Path) -> None:
        self._node, self._agent_folder = node, agent_folder
        self.mirror: Mirror | None = None
        self._keep = False

    def lead(self, value: Value) -> Value:
        return self.mirror.lead(value) if self.mirror else value

    def reply(self, request: FileRequest) -> object:
        if request["kind"] == "open":
            return self._open(request)
        assert self.mirror
        lead = self.mirror.lead
        if request["kind"] == "place":
            return self.mirror.place(request)
        if request["kind"] == "compare":
            return fingerprint_folders(request["folders"])
        if request["kind"] == "borrow":
            self.mirror.borrow(request["folder"])
            return None
        if request["kind"] == "python":
            return base_environment(Path(lead(request["environment"])), request["abi"], lead(request["candidates"]))
        if request["kind"] == "list":
            return list(list_files(lead(request["paths"]), request["secrets"]))
        return [read_part(lead(path), offset, length) for path, offset, length in request["parts"]]

    def _open(self, request: OpenRequest) -> OpenReply:
        inherited = dict(os.environ)
        self.mirror, self._keep = Mirror(request, self._node, self._agent_folder), request["keep"]
        if not self._keep:
            reaper.remove_later(self._agent_folder, Path(self.mirror.root))
        os.environ.update({**request["secrets"], NODE_ROOT: self.mirror.root})
        return OpenReply(env=inherited)

    def close(self) -> None:
        if self.mirror and not self._keep:
            remove_tree(Path(self.mirror.root))
