"""What the commands are made of: a local server, config files, sample data and load tests."""
