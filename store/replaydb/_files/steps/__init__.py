"""Reading the rows of a file as the steps of episodes."""
