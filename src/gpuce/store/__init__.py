"""All the SQL: the record of jobs, which only the daemon writes, and the accounts."""
