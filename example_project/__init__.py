"""A small shop that shows django_dlock at work, and the servers to run it on."""
