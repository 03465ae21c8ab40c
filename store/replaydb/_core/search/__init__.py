"""What both sides of a connection know about searches: actions' forms and parameters, niches and fronts."""
