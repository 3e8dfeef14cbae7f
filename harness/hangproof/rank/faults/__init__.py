"""Inject faults. Nothing here is loaded unless the job has some, or a hunt is learning its points."""
