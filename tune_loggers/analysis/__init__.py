"""Tables to tables: what a sweep's results say."""
