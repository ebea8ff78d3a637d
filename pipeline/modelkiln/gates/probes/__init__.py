"""Sends real requests to a server over HTTP, and checks the answers, mainly for `smoke`."""
