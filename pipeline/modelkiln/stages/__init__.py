"""The cache and the child processes that every slow step runs through."""
