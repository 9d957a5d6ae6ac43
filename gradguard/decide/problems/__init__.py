"""Which problems the observations show. Only the judge calls this."""
