"""Kubernetes as a cluster, through the user's own kubectl."""
