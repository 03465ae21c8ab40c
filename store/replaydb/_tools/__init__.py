"""The command line, and the reports and the runner behind it."""
