"""Holds the HTTP front. Each protocol is a folder that translates to `worker/messages.py`."""
