"""The program that measures nodes, as a framework."""
