"""Turn the SHOP_* environment variables into settings."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

_ENGINES = {"postgres": "postgresql", "postgresql": "postgresql", "mysql": "mysql"}


def database_settings(url: str, home: Path) -> dict[str, Any]:
    if url == "sqlite":
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(home / "shop.sqlite3"),
            "CONN_MAX_AGE": 60,
            "OPTIONS": {
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
                "transaction_mode": "IMMEDIATE",
                "timeout": 20,
            },
        }
    parts = urlsplit(url)
    if parts.scheme not in _ENGINES:
        raise ImproperlyConfigured(
            "SHOP_DATABASE must be sqlite, postgres://USER:PASSWORD@HOST:PORT/NAME or mysql://..."
            " To have a server started for you, pass --database to flash_sale or open_shop."
        )
    if parts.scheme == "mysql":
        import pymysql

        pymysql.install_as_MySQLdb()
    return {
        "ENGINE": f"django.db.backends.{_ENGINES[parts.scheme]}",
        "NAME": unquote(parts.path.lstrip("/")),
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
        "CONN_MAX_AGE": 60,
    }


def redis_url(locks: str) -> str | None:
    """The Redis that SHOP_LOCKS names, or None for locks in the database."""
    if locks == "database":
        return None
    if urlsplit(locks).scheme not in {"redis", "rediss", "unix"}:
        raise ImproperlyConfigured(
            "SHOP_LOCKS must be database or redis://HOST:PORT/DB."
            " To have a server started for you, pass --locks to flash_sale or open_shop."
        )
    return locks
