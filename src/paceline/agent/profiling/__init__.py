"""Gathers inside the workload what explains a result: compiled programs, source, a trace and samples of the host."""
