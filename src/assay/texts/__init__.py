"""The user's own text, in the forms that people keep it in."""
