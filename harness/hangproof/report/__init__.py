"""Findings in, words out: every sentence of a report is written here."""
