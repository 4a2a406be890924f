"""What a lock does to its holder's own use of the database, and the patches that this takes."""
