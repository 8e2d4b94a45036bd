"""Everything on disk: the journal and the database. The only package that speaks SQL."""
