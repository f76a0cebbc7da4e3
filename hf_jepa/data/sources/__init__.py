"""Data sources. Each is a function from a place to rows: a list of tables or streams, whose rows name their splits."""
