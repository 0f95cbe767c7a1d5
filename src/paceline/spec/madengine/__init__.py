"""Turns the model cards of madengine into specs."""
