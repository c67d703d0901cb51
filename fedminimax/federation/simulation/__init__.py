"""Simulated clients: their transport, and the attacks and delays that wrap it."""
