"""What step 3 does on nodes that are held."""
