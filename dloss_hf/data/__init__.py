"""Tables of scans and reports as typed examples, and their splits."""
