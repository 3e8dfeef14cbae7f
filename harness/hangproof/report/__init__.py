"""Diagnosis in, text out."""
