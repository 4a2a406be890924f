import os
import sys

import django

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.settings"
    django.setup()

    from .command import Command

    Command().run_from_argv(["make", "compare", *sys.argv[1:]])
