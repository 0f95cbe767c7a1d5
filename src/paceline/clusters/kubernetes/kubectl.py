"""Runs the user's `kubectl`, always in one context and namespace."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from paceline.records.errors import InputError, PacelineError
from paceline.spec.pod_template import Manifest

# Inside a pod, kubectl needs no configuration and acts as the pod's service account.
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubectlError(PacelineError):
    """kubectl failed. `said` holds its own words."""

    def __init__(self, verb: str, said: str) -> None:
        super().__init__(f"kubectl {verb} failed: {said}")
        self.said = said


@dataclass(frozen=True)
class Kubectl:
    """Where a Job is. Both are named on every call, so a change of context elsewhere cannot redirect a run."""

    # Empty inside a pod, and in a dry run.
    context: str = ""
    namespace: str = ""

    @classmethod
    def current(cls, namespace: str | None) -> "Kubectl":
        """Fix the user's current context and, unless one is given, its namespace."""
        try:
            config = json.loads(cls().run("config", "view", "--output=json"))
        except KubectlError as error:
            raise InputError(f"kubectl cannot read its configuration: {error.said}. Check KUBECONFIG.") from None
        context = config.get("current-context", "")
        own = [each["context"].get("namespace") for each in config.get("contexts") or () if each["name"] == context]
        if own:
            return cls(context, namespace or own[0] or "default")
        if not context and "KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists():
            return cls(context, namespace or _OWN_NAMESPACE.read_text().strip())
        raise InputError("kubectl has no current context. Set KUBECONFIG, or run `kubectl config use-context NAME`.")

    def command(self, *words: str) -> list[str]:
        flags = [f"--{flag}={value}" for flag, value in vars(self).items() if value]
        return ["kubectl", *flags, *words]

    def run(self, *words: str, given: Manifest | None = None, seconds: float = 60) -> str:
        """Return what kubectl prints, with the object that is `given` as its input."""
        try:
            # In a session of its own, so that a second Ctrl-C does not stop the Job's deletion.
            done = subprocess.run(
                self.command(*words),
                input=json.dumps(given) if given else "",
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise InputError("cluster.kind is kubernetes, and kubectl is not on PATH. Install it there.") from None
        except subprocess.TimeoutExpired:
            raise KubectlError(words[0], f"no answer within {seconds:.0f} s") from None
        if done.returncode:
            # Its log lines start like E0102, and repeat what it says last.
            lines = [line.strip() for line in done.stderr.splitlines() if not line[1:5].isdigit()]
            raise KubectlError(words[0], " ".join(lines).rstrip(". ") or f"it exited with {done.returncode}")
        return done.stdout

    def get(self, kind: str, name: str, *, seconds: float = 60) -> Manifest | None:
        found = self.run("get", "--ignore-not-found", "--output=json", kind, "--", name, seconds=seconds)
        return json.loads(found) if found.strip() else None

    def items(self, kind: str, *flags: str, seconds: float = 60) -> list[Manifest]:
        return list(json.loads(self.run("get", kind, "--output=json", *flags, seconds=seconds))["items"])

    def events(self, of: Manifest) -> list[Manifest]:
        """List an object's events, oldest first. They only explain, so there are none if they cannot be had."""
        try:
            events = self.items("events", f"--field-selector=involvedObject.uid={of['metadata']['uid']}", seconds=10)
        except KubectlError:
            return []
        return sorted(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
