"""Who is told of the result."""

import os
import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ValidationInfo, field_validator, model_validator

from paceline.records.result import Verdict
from paceline.spec.values import as_list

_TEAMS_CONNECTOR = re.compile(
    r"msteams://|https?://([\w.-]+\.webhook|outlook)\.office(365)?\.(com|us)[:/]", re.IGNORECASE
)


class Notify(BaseModel, frozen=True, extra="forbid"):
    """One address to notify, and of which verdicts."""

    # Holds one Apprise URL. Those have passwords and tokens in them, so a spec only names it.
    variable: str
    # `run` counts as a pass, or as invalid if it failed.
    when: Annotated[tuple[Verdict, ...], BeforeValidator(as_list)] = tuple(Verdict)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        if isinstance(given, dict) and "variable" not in given:
            raise ValueError("this needs 'variable', the name of an environment variable that holds the URL.")
        return {"variable": given} if isinstance(given, str) else given

    @field_validator("variable")
    @classmethod
    def _usable(cls, name: str, info: ValidationInfo) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("a URL is a secret, and the spec is stored. Export it, and give the variable's name.")
        # Only a spec that is loaded to be run has a context: reading a stored one needs no URL.
        if info.context is not None:
            _check_url(name)
        return name


Notifications = Annotated[tuple[Notify, ...], BeforeValidator(as_list)]


def _check_url(name: str) -> None:
    """Check that the variable holds a URL that Apprise can use. Nothing is sent, and no message shows the value."""
    if not (url := os.environ.get(name, "").strip()):
        raise ValueError(f"{name} is not set. Export its URL, or pass --set 'notify=[]' to tell nobody.")
    try:
        from apprise import Apprise
    except ImportError:
        raise ValueError("notifications need Apprise. Run: pip install 'paceline[notify]'") from None
    if _TEAMS_CONNECTOR.match(url):
        raise ValueError(
            f"{name} holds the address of an Office 365 connector, which Microsoft has retired. In Teams, "
            "add a workflow that posts to the channel when a webhook request is received, and give its address."
        )
    if Apprise.instantiate(url) is None:
        raise ValueError(
            f"{name} does not hold a URL that Apprise can use. Give mailtos://USER:PASSWORD@HOST?to=ADDRESS, "
            "the address of a Slack webhook or a Teams workflow, or jsons://HOST/PATH for any other webhook."
        )
