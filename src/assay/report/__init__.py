"""The tables: one row for everything that the config asks for, whatever became of it."""
