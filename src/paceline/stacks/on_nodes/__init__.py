"""Stacks that exist only on the nodes: a pod's image, or a host's own Python."""
