"""An episode set's live state: its rows, the links between them, and what windows and goals are drawn from."""
