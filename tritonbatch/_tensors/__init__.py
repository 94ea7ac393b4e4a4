"""Collate and split: buffers, strides and devices. It knows no servers and no models."""
