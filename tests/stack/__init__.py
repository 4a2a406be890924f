"""Beside other people's packages. `tox -e stack` installs them and runs these tests."""
