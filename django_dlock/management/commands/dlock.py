"""`manage.py dlock`: see locks and their history, end them, and run a program under one."""

import argparse
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser, no_translations

from django_dlock import display
from django_dlock.core.acquire import acquire
from django_dlock.core.holder import DLOCK_RUN, describe, this_program
from django_dlock.core.keys import literal_names
from django_dlock.core.lease import Lease
from django_dlock.core.listing import LockInfo, current_scopes, force_release, list_locks, revoke
from django_dlock.core.options import DEFAULT, check_options
from django_dlock.core.scopes import lock_id
from django_dlock.core.settings import configured, get_backend
from django_dlock.errors import LockError, LockLost, LockUnavailable
from django_dlock.history.reading import COSTLIEST, Selection, bring_up_to_date
from django_dlock.integrations.call import command_error
from django_dlock.management import output
from django_dlock.management.first_migration import migrate_lock_tables
from django_dlock.management.supervisor import supervise
from django_dlock.parking.listing import discard, list_parked
from django_dlock.runtime.flows import run

#: Exit statuses, from sysexits.h where it has one.
EXIT_USAGE, EXIT_LOST, EXIT_MISCONFIGURED, EXIT_INTERRUPTED = 2, 70, 78, 130
#: The name for deploys. It makes the lock tables, and by default it waits for as long as it takes.
MIGRATE = "migrate"


class Subparser(CommandParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Keep the command as it is: argparse would drop a `--` of its own."""
        if self.get_default("command") is None or "--" not in args:
            return super().parse_known_args(args, namespace)
        split = args.index("--")
        options, unknown = super().parse_known_args(args[:split], namespace)
        options.command = args[split + 1 :]
        return options, unknown


class Command(BaseCommand):
    help = "List, revoke or release distributed locks, or run a program under one."
    # One broken alias must not keep an operator from the others.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, parser_class=Subparser)

        def action(name: str, summary: str, **more: Any) -> Subparser:
            parser = actions.add_parser(name, help=summary, description=summary, **more)
            parser.add_argument("--using", metavar="ALIAS", help="The DLOCK alias.")
            for applied_by_django in ("--settings", "--pythonpath"):
                parser.add_argument(applied_by_django, help=argparse.SUPPRESS)
            return parser

        listing = action("list", "Show the held locks and the parked tasks.")
        listing.add_argument("--json", action="store_true", help="Print JSON, with the queues.")
        listing.add_argument("--scope", metavar="TENANT", help="Only this tenant's locks.")
        listing.add_argument("--parked", action="store_true", help="Only the parked tasks.")

        history = action("history", "Show the incidents, the newest first.")
        history.add_argument("search", nargs="*", metavar="WORD", help="As in the admin's search.")
        history.add_argument("--name", help="Only this lock's.")
        history.add_argument("--kind", choices=list(display.INCIDENTS))
        history.add_argument(
            "--hours", type=positive_number, default=24, help="How far back. Default: 24."
        )
        history.add_argument("--limit", type=positive_number, default=100, help="Default: 100.")
        history.add_argument("--json", action="store_true", help="Print JSON.")
        history.add_argument("--scope", metavar="TENANT", help="Only this tenant's.")

        discarding = action("discard", "Discard the Celery tasks that are parked behind a name.")
        discarding.add_argument("name", metavar="NAME")
        discarding.add_argument("--scope", metavar="TENANT", help="The tenant whose name it is.")
        discarding.add_argument("--noinput", "--no-input", action="store_true", help="Do not ask.")

        for name, summary in (
            ("revoke", "Stop renewing a lock. It is free once its holder lets go or runs out."),
            ("release", "Free a lock now, although its holder may still be working."),
        ):
            ending = action(name, summary)
            ending.add_argument("name", metavar="NAME")
            ending.add_argument("--fence", type=int, help="Only the holder with this fence.")
            ending.add_argument("--scope", metavar="TENANT", help="The tenant whose name it is.")

        usage = "%(prog)s [options] NAME -- COMMAND..."
        running = action("run", "Run a program while holding a lock.", usage=usage)
        running.add_argument("name", metavar="NAME")
        running.set_defaults(command=())
        for flag, default, summary in (
            ("--wait", DEFAULT, "The longest wait. 0 tries once, and inf waits for ever."),
            ("--ttl", DEFAULT, "How long the lock outlasts a host that dies."),
            ("--max-hold", None, "Be done by then. The program is ended up to ttl/4 before."),
            ("--min-hold", 0, "Keep the name taken for this long, even if the program ends."),
        ):
            running.add_argument(flag, type=float, default=default, metavar="SECONDS", help=summary)
        running.add_argument("--limit", type=int, default=1, help="How many may hold at once.")
        running.add_argument("--shared", action="store_true", help="Grant as a reader.")

    @no_translations
    def handle(self, *args: Any, action: str, **options: Any) -> None:
        try:
            getattr(self, f"_{action}")(**options)
        except ImproperlyConfigured as error:
            raise CommandError(display.printable(error), returncode=EXIT_MISCONFIGURED) from error
        except LockLost as error:
            raise CommandError(error, returncode=EXIT_LOST) from error
        except LockError as error:
            raise command_error(error) from error
        except KeyboardInterrupt:
            raise SystemExit(EXIT_INTERRUPTED) from None

    def _list(self, using: str | None, **options: Any) -> None:
        locks, failures, _, scopes, _ = list_locks(using, scope=options["scope"])
        try:
            parked = [info for info in list_parked(scopes) if using in (None, info.using)]
        except LockUnavailable as error:
            if options["parked"]:
                raise
            self.stderr.write(display.printable(f"The parked tasks cannot be read. {error}"))
            parked = []
        if options["json"]:
            shown = output.parked_json(parked) if options["parked"] else output.json(locks, parked)
            self.stdout.write(json.dumps(shown, indent=2))
        elif options["parked"]:
            self.stdout.write(output.parked_table(parked) if parked else "No tasks are parked.")
        else:
            if locks or not failures:
                self.stdout.write(output.table(locks) if locks else "No locks are held.")
            if parked:
                self.stdout.write(f"\n{output.parked_table(parked)}")
        self._report(failures)

    def _history(self, using: str | None, name: str | None, **options: Any) -> None:
        aliases = [get_backend(using).alias.name] if using else list(configured())
        scope = options["scope"]
        scopes = current_scopes() if scope is None else dict.fromkeys(aliases, scope)
        selection = Selection(
            since=max(time.time() - options["hours"] * 3600, 0),
            kind=options["kind"] or "",
            using=using or "",
            lock_ids=[lock_id(each, scopes.get(each, ""), name) for each in aliases if name],
            search=" ".join(options["search"]),
            scopes=scopes,
        )
        bring_up_to_date()
        incidents = selection.incidents(math.ceil(options["limit"]))
        if options["json"]:
            self.stdout.write(json.dumps(output.history_json(incidents), indent=2))
        elif incidents:
            self.stdout.write(output.history_table(incidents))
            if costs := selection.costliest(COSTLIEST):
                self.stdout.write(f"\n{output.cost_table(costs)}")
        else:
            self.stdout.write(f"No incidents were found in the last {options['hours']:g} hours.")

    def _discard(self, name: str, using: str | None, scope: str | None, **options: Any) -> None:
        scopes = list_locks(using, name, scope).scopes
        parked = [
            info
            for info in list_parked(scopes)
            if (info.name, info.scope) == (name, scopes.get(info.using, ""))
            and using in (None, info.using)
        ]
        if not parked:
            raise CommandError(f"No tasks are parked behind {name!r}.")
        if not options["noinput"]:
            self.stdout.write(output.parked_table(parked))
            self.stdout.write("These tasks will never run. Type 'yes' to discard them: ", ending="")
            self.stdout.flush()
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise CommandError("Nothing was discarded.")
        self.stdout.write(
            f"Tasks discarded: {sum(discard(info, this_program()) for info in parked)}."
        )

    def _revoke(self, **options: Any) -> None:
        self._end(revoke, "Revoked {}. It is free once the holder lets go or runs out.", **options)

    def _release(self, **options: Any) -> None:
        self._end(force_release, "Released {}. The holder may work on until it notices.", **options)

    def _end(
        self,
        operation: Callable[[LockInfo, str], bool],
        done: str,
        name: str,
        using: str | None,
        fence: int | None,
        **options: Any,
    ) -> None:
        locks, failures, *_ = list_locks(using, name, options["scope"])
        locks = [info for info in locks if fence in (None, info.fence)]
        if len(aliases := sorted({info.using for info in locks})) > 1:
            raise CommandError(f"{name!r} is held on {aliases}. Choose one with --using.")
        ended = False
        for info in locks:
            if operation(info, this_program()):
                ended = True
                self.stdout.write(display.printable(done.format(f"{name!r} from {info.holder}")))
        self._report(failures)
        if not ended:
            raise CommandError(f"Nobody holds {name!r}{f' with fence {fence}' if fence else ''}.")

    def _run(self, name: str, using: str | None, command: list[str], **options: Any) -> None:
        if not command:
            raise CommandError("Write: dlock run NAME -- COMMAND...", returncode=EXIT_USAGE)
        if not hasattr(os, "fork"):
            raise CommandError("dlock run needs a POSIX system.")
        given = {k: options[k] for k in ("wait", "ttl", "max_hold", "min_hold", "limit", "shared")}
        if name == MIGRATE and given["wait"] is DEFAULT:
            given["wait"] = math.inf
        fixed = {"atomic": False, "on_busy": None, "on_lost": "raise", "methods": None}
        try:
            checked, names = (
                check_options(using or "default", **given, **fixed),
                literal_names(name),
            )
        except ValueError as error:
            raise CommandError(error, returncode=EXIT_USAGE) from error
        if name == MIGRATE:
            migrate_lock_tables(get_backend(checked.using))
        # Only the program is shown to operators, since its arguments may be secrets.
        holder = describe("command", DLOCK_RUN, command[0])
        with run(acquire(Lease(), checked, names, holder)) as lease:
            status = supervise(_runnable(command), lease)
        if status:
            raise SystemExit(status)

    def _report(self, failures: dict[str, Exception]) -> None:
        """Print the errors, but for the last, which decides the exit status."""
        if failures:
            *others, last = failures.values()
            for error in others:
                self.stderr.write(display.printable(error))
            raise last


def positive_number(text: str) -> float:
    if not 0 < (number := float(text)) < 10**9:
        raise ValueError(text)
    return number


def _runnable(command: list[str]) -> list[str]:
    """Let a bare `manage.py` run, although it is not on the path."""
    program = command[0]
    is_script = program.endswith(".py") and os.path.isfile(program) and not shutil.which(program)
    return [sys.executable, *command] if is_script else command
