"""Tables to people: files and pictures."""
