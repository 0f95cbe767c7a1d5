"""Programs that run as processes of their own beside the agent, each as `python -I -S FILE`."""
