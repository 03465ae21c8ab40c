"""Buffers: plain rows, which may be staged before they are published."""
