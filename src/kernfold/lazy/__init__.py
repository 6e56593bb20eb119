"""The lazy array: shapes, broadcasting, dtypes and errors in the user's terms."""
