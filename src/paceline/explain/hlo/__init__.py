"""XLA's optimised programs: reading them from text and from traces, and what work and memory they hold."""
