"""Computing clients' fields and steps, many clients at a time, and keeping their state."""
