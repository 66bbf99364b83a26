"""The stages, and what plans and runs them. Planning imports no ML framework."""
