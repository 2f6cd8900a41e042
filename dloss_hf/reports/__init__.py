"""From raw reports to organ rows."""
