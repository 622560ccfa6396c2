"""Figures, tables and the HTML page that compare runs."""
