"""Checks that tie several keys together."""
