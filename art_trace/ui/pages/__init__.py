"""One function for each page. It reads what its template shows, and leaves the rest to that."""
