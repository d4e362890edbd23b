"""Works out what the columns of a row mean (schema.py), and reads them into a common form (content.py)."""
