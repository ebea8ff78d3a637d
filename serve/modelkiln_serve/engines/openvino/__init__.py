"""Runs OpenVINO IR models through OpenVINO GenAI."""
