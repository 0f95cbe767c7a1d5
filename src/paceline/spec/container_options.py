"""The spec's `cluster.container_options`: a site's own flags for the command that starts a container."""

import re
from typing import Annotated

from pydantic import AfterValidator

from paceline.agent.masking import looks_secret
from paceline.spec.values import Command

# The options of the four runtimes that Paceline depends on, and why.
_RESERVED = {
    "name rm rmi replace restart detach cidfile pod pod-id-file sig-proxy": "Each container is removed by its name.",
    "context host url connection remote runroot imagestore storage-driver tmpdir transient-store db-backend "
    "namespace module": "Clean-up must find the container. Set this in the runtime's own configuration.",
    "pid net network ipc uts contain containall compat": "Ranks share the node's processes, network and memory.",
    "env env-file env-host env-merge unsetenv unsetenv-all secret": "Use an arm's 'env', or its 'secrets'.",
    "creds docker-login docker-password passphrase decryption-key": "Log in with the runtime's own command.",
    "attach interactive tty log-driver log-opt": "Output goes only to the run's logs, where secrets are masked.",
    "entrypoint rc conf workdir pwd cwd rootfs pull platform help version": "The spec says what runs, and where.",
}


def _check(options: tuple[str, ...]) -> tuple[str, ...]:
    # No message repeats a value, which may be a secret.
    for number, option in enumerate(options, 1):
        if not (named := re.fullmatch(r"--([a-z][a-z0-9-]*)(=.*)?", option)) or not option.isprintable():
            raise ValueError(f"word {number} is not a long option. Write each as one word, like --device=/dev/gdrdrv.")
        # Alone, --root is enroot's. With a value it is Podman's store.
        name = "runroot" if named[1] == "root" and named[2] else named[1]
        for names, why in _RESERVED.items():
            if name in names.split():
                raise ValueError(f"--{named[1]} is Paceline's to set. {why}")
        for key, value in re.findall(r"(?<![\w-])-*([\w-]+)=(?=([^,]*))", option):
            if looks_secret(key.replace("-", "_"), value):
                raise ValueError(f"--{named[1]} passes a secret, and the spec is stored with the run. Use 'secrets'.")
    return options


ContainerOptions = Annotated[Command, AfterValidator(_check)]
