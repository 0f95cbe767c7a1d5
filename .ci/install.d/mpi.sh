#!/bin/bash
# Open MPI, and what it takes to build a program against it.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends openmpi-bin libopenmpi-dev gcc libc6-dev
