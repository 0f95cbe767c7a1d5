"""What is known of the speed and the health of nodes."""
