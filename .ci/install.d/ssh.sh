#!/bin/bash
# OpenSSH, and the Python that the test hosts have.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends openssh-server openssh-client python3
