"""What the guards of several ranks do together."""
