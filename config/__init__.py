"""The site file: its schema, its checks, and the hall it describes as arrays."""
