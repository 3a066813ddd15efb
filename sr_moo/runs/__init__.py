"""The run directory, its database and metadata, their migrations, and `SearchResult`."""
