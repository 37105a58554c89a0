"""`stepwell doctor`: small real steps, and what their results say about a machine or a region."""
