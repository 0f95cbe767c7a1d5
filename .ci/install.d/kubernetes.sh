#!/bin/bash
# The programs of a Kubernetes cluster. None is put on PATH or started: tests/kubernetes_cluster.py does that.
set -euo pipefail

DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    runc containernetworking-plugins iproute2 iptables openssl

if [ ! -x /opt/kubernetes/bin/kubelet ]; then
    micromamba create -y -q -p /opt/kubernetes -c conda-forge kubernetes-{server,node,client}=1.34 etcd
fi
# Installing containerd's package would start a service, so only its programs are taken.
if [ ! -x /opt/kubernetes/bin/containerd ]; then
    cd "$(mktemp -d)"
    apt-get download -qq containerd
    dpkg --extract containerd_*.deb .
    mv usr/bin/{ctr,containerd-shim-runc-v2,containerd} /opt/kubernetes/bin/
    rm -r "$PWD"
fi
