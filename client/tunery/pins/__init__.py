"""Results in a text file, from which a build is answered in the place of the database."""
