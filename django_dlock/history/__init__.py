"""Incidents: summed up in memory, written in the background, and read for operators."""
