"""Hooks into frameworks, which tie their hidden collectives to the user's own lines."""
