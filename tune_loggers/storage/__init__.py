"""Getting bytes safely into files: appends, locks, retries and uploads."""
