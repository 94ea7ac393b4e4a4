"""What the commands are built from: a server, perf_analyzer, config checks and reports."""
