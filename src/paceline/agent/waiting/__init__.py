"""Who waits for whom, as the kernel shows it."""
