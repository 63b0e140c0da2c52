"""The `ddpjobs` command: it parses, calls the library and prints."""
