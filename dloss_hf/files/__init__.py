"""Tables, atomic writes, versioned JSON, the Hub, and errors."""
