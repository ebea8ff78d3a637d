"""What a command returns, and its forms for people and for CI."""
