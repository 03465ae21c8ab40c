"""A store on another host: its client, its server, and how they trust each other."""
