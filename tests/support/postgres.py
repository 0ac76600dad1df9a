"""A temporary PostgreSQL server on loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.server import find_free_port


def find_postgres_executable(name):
    """Return the path of the PostgreSQL program `name`. Outside CI, skip the test if it is not installed."""
    candidates = [*filter(None, [shutil.which(name)]), *sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))]
    if not candidates and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    return candidates[-1]


@contextmanager
def run_postgres_server():
    """Start a server, and yield a function that creates an empty database and returns its URL."""
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    port = find_free_port()
    server_url = f"postgresql://tester@127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as data_directory:
        if user:
            shutil.chown(data_directory, user)

        def run_program(name, *arguments):
            command = [find_postgres_executable(name), "-D", data_directory, *arguments]
            subprocess.run(command, user=user, cwd="/", check=True, stdout=subprocess.DEVNULL)

        def create_database():
            name = f"test_{secrets.token_hex(4)}"
            with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"{server_url}/{name}"

        run_program("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        server_options = f"-h 127.0.0.1 -p {port} -k {data_directory} -F"
        run_program("pg_ctl", "-o", server_options, "-l", f"{data_directory}/log", "start")
        try:
            yield create_database
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")
