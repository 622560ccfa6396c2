"""Where blocks of clients run: on this machine's threads, or on Ray."""
