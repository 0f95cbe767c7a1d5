"""What an agent does on a node that shares no files with the controller."""
