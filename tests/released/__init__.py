"""A rolling deploy from release 0.1.0. The archive is `git archive 68a2567 django_dlock`."""
