"""The secret by which the ranks of one launch know each other."""

import hmac
import os

from paceline.launch.ranks.slot import RankSlot

# It lives and dies with this controller.
_KEY = os.urandom(32)


def launch_token(slot: RankSlot) -> str:
    """Return a text that is the same for all ranks of a launch, and that nobody else can guess."""
    return hmac.digest(_KEY, os.fsencode(slot.work / slot.launch), "sha256").hex()
