"""Gets code, environments and results to and from nodes that share no files with this machine."""
