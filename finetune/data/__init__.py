"""Parsing of uploaded files into examples, with a report on the data."""
