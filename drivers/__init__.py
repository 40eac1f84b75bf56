"""All I/O with equipment and logs."""
