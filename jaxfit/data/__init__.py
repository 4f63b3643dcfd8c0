"""Users' arrays, labels and units, as curves of plain numbers."""
