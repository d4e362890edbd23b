"""One function a verb. Each is exported as `gradattr.<verb>` and is what the command line calls."""
