"""Read the user's own labels: folders, tables and boxes."""
