"""Scores and pictures for people to read: tables, galleries and `report.html`."""
