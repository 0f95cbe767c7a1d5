"""What `paceline nodes` found, for a terminal and as a page."""
