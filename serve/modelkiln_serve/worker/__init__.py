"""The process that runs one model: it tokenizes, schedules, decodes and detokenizes."""
