"""Files and URLs, tables, and the cache folder."""
