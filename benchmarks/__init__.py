"""django_dlock beside its peers, on servers that the run starts itself."""
