"""Encoders and networks that several tasks use."""
