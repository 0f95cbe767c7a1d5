"""Pure statistics, on which verdict/ builds a gate's result. Nothing here reads a file or a launch's evidence."""
