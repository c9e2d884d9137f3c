"""Why did it say that? Analyses of one transcript, where the others take a table of items."""
